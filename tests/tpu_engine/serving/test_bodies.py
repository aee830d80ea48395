"""Each key of OpenAI's own client is followed, accepted where it changes nothing, or refused by name."""

import json

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat
from pydantic import ValidationError

from tpu_engine.data.conversations.tools import as_tools
from tpu_engine.serving.bodies import ChatBody, CompletionBody

REQUIRED = {ChatBody: {"messages": [{"role": "user", "content": "Hi"}]}, CompletionBody: {"prompt": "Hi"}}
FOLLOWED = {"model", "messages", "prompt", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"}
FOLLOWED |= {"stop", "tools", "tool_choice", "parallel_tool_calls", "n", "logprobs", "top_logprobs"}
# A value that changes nothing, and one that would change the answer if there is any.
SHARED = {
    "user": ("me", None),
    "stream_options": ({"include_obfuscation": False}, None),
    "presence_penalty": (0, 0.5),
    "frequency_penalty": (0, -0.5),
    "logit_bias": ({}, {"7": 100}),
}
VALUES = {
    CompletionBody: SHARED | {"echo": (False, True), "best_of": (1, 2), "suffix": ("", "!")},
    ChatBody: SHARED
    | {
        "store": (True, None),
        "metadata": ({"team": "a"}, None),
        "safety_identifier": ("me", None),
        "service_tier": ("auto", None),
        "prediction": ({"type": "content", "content": "Hello"}, None),
        "prompt_cache_key": ("key", None),
        "prompt_cache_options": ({"ttl": "30m"}, None),
        "prompt_cache_retention": ("24h", None),
        "response_format": ({"type": "text"}, {"type": "json_object"}),
        "modalities": (["text"], ["text", "audio"]),
        "verbosity": ("medium", "low"),
        "functions": ([], [{"name": "f"}]),
        "function_call": ("none", {"name": "f"}),
        "audio": (None, {"voice": "alloy", "format": "wav"}),
        "moderation": (None, {"model": "any"}),
        "reasoning_effort": (None, "low"),
        "web_search_options": (None, {}),
    },
}


@pytest.mark.parametrize(("body", "route"), [(ChatBody, chat), (CompletionBody, completion)])
def test_every_key_of_the_client(body, route):
    assert route.CompletionCreateParamsBase.__annotations__.keys() - FOLLOWED == VALUES[body].keys()
    body(**REQUIRED[body], **{key: harmless for key, (harmless, _) in VALUES[body].items()})
    for key, (_, changing) in VALUES[body].items():
        if changing is not None:
            with pytest.raises(ValidationError) as refusal:
                body(**REQUIRED[body], **{key: changing})
            assert refusal.value.errors()[0]["loc"][0] == key


def test_a_tool_is_offered_as_training_writes_it():
    """transformers describes a function with `return`, which OpenAI's schema lacks."""
    function = {"description": "The tide.", "name": "tide", "return": {"type": "string"}, "strict": False}
    tools = [{"type": "function", "function": function}]
    assert json.dumps(ChatBody(**REQUIRED[ChatBody], tools=tools).offered_tools()) == json.dumps(as_tools(tools))
    with pytest.raises(ValidationError) as refusal:
        ChatBody(**REQUIRED[ChatBody], tools=[{"type": "function", "function": function | {"strict": True}}])
    assert refusal.value.errors()[0]["loc"] == ("tools", 0, "function", "strict")
