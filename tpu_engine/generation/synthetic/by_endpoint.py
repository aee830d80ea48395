"""An endpoint answers a file of prompts here, with one call for each sample."""

import itertools
import json
from collections.abc import Iterator

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.format import as_turns
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.messages import split_reasoning
from tpu_engine.data.images.decode import decode, jpeg_url
from tpu_engine.data.images.references import load_embedded
from tpu_engine.generation.endpoint import Call, Endpoint, Response, as_request_messages
from tpu_engine.generation.synthetic import samples
from tpu_engine.protocol.stages.generate import Draws, PromptFile


def sample_by_endpoint(folder: str, endpoint: Endpoint, prompts: PromptFile, draws: Draws) -> None:
    """Answer the prompts that the folder lacks. A call that is refused gives an empty reply."""
    first = samples.resume_point(folder)
    calls = (call for prompt in samples.read_prompts(prompts, first) for call in _calls(endpoint, prompt, draws))
    replies = map(_as_reply, endpoint.in_order(calls))
    groups = (list(itertools.islice(replies, draws.samples)) for _ in range(first, prompts.count))
    samples.write_samples(folder, first, prompts.count, groups)


def _calls(endpoint: Endpoint, prompt: samples.NumberedPrompt, draws: Draws) -> Iterator[Call]:
    urls = prompt["images"]["urls"] if "images" in prompt else []
    images = [jpeg_url(decode(load_embedded(url))) for url in urls]
    body = {
        "messages": as_request_messages(as_turns(prompt["prompt"]), images),
        **endpoint.limit_of(draws.max_new_tokens),
    }
    body["temperature"] = draws.temperature
    if draws.top_p < 1:
        body["top_p"] = draws.top_p
    if prompt["tools"]:
        body["tools"] = prompt["tools"]
    return (Call(body, (draws.seed, sample)) for sample in range(draws.samples))


def _as_reply(response: Response) -> Reply:
    message = split_reasoning({"role": "assistant", "content": response.content})
    reasoning = response.reasoning or message.get("reasoning_content", "")
    content = message["content"]
    try:
        functions = [call["function"] for call in response.tool_calls]
        calls = [ToolCall(each["name"], dict(json.loads(each["arguments"] or "{}"))) for each in functions]
    except (ValueError, LookupError, TypeError):  # Such a call is of no use to learn from.
        return Reply("")
    full_text = f"<think>{reasoning}</think>{content}" if reasoning else content
    return Reply(content, reasoning, calls, full_text, completion=content, is_cut=response.is_cut)
