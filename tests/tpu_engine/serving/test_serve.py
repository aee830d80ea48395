import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests import tiny
from tests.browser import page_at
from tests.command import PODTUNE
from tests.engine import Engine
from tests.tpu_engine.data.workshop import make_tokenizer
from tests.tpu_engine.generation.whole_pass import log_probs_after
from tests.waiting import free_port, kill_tree, wait_for
from tpu_engine.inference import load
from tpu_engine.serving.text import Detokenizer, stable_prefix

KEY = "sesame"
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}


@contextlib.contextmanager
def serving(model, *options):
    port = free_port()
    server = subprocess.Popen(
        [PODTUNE, "serve", model, "--port", str(port), *options], env=os.environ | {"PODTUNE_API_KEY": KEY}
    )

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_for(is_up, pause=0.3)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
    finally:
        kill_tree(server)


def root(client):
    return str(client.base_url).removesuffix("v1/")


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # It is random, and so writes stray bytes. When greedy, it never stops.
    return tiny.write_model(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, "--slots", "4", "--queue", "4") as client:
        yield client


@pytest.mark.full
def test_the_api_and_the_chat_page(client, model):
    """One test, so that one server serves it all."""
    loaded = load(model)
    check_requests_get_what_they_would_get_alone(client, loaded)
    check_choices_and_log_probabilities(client, loaded)
    check_refusals(client)
    check_a_full_queue_and_disconnects(client)
    check_the_chat_page_with_the_key(client, loaded)


def check_requests_get_what_they_would_get_alone(client, loaded):
    def ask(i, **more):
        options = {"max_tokens": 20 + 15 * i, "seed": i, "temperature": i % 2 * 1.5, "top_p": 1 - i / 20}
        return client.chat.completions.create(
            model="any", messages=user("x" * 9 * i + "?"), extra_body={"top_k": 10 * i}, **options, **more
        )

    def streamed(i, **more):
        return "".join(chunk.choices[0].delta.content for chunk in ask(i, stream=True, **more))

    alone = [ask(i).choices[0].message.content for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(streamed, range(8))) == alone
    assert alone[1] == loaded.generate("x" * 9 + "?", max_new_tokens=35, temperature=1.5, top_k=10, top_p=0.95, seed=1)
    stop = next(a + b for a, b in zip(alone[7][5:], alone[7][6:], strict=False) if (a + b).isascii())
    stopped = ask(7, stop=stop).choices[0]
    assert (
        stopped.finish_reason == "stop"
        and stopped.message.content == streamed(7, stop=[stop]) == alone[7].partition(stop)[0]
    )
    text = client.completions.create(model="any", prompt="abc", temperature=0)
    assert (text.choices[0].finish_reason, text.usage.prompt_tokens, text.usage.completion_tokens) == ("length", 3, 16)
    assert text.choices[0].text == loaded.generate("abc", max_new_tokens=16, chat=False)
    assert list(ask(0, stream=True, stream_options={"include_usage": True}))[-1].usage.completion_tokens == 20
    assert len(client.models.list().data) == 1


def check_choices_and_log_probabilities(client, loaded):
    options = {"model": "any", "max_tokens": 6, "seed": 3, "temperature": 1.5}
    chat = options | {"messages": user("?"), "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**chat, n=6)
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert len({tuple(entry.logprob for entry in choice.logprobs.content) for choice in whole.choices}) == 6
    unscored = sum(choice.finish_reason == "stop" for choice in whole.choices)  # A stop token has no entry.
    assert sum(len(choice.logprobs.content) for choice in whole.choices) == whole.usage.completion_tokens - unscored
    assert whole.choices[0].message == client.chat.completions.create(**chat).choices[0].message
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**chat, n=6, stream=True)]
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.delta.content for chunk in own) == choice.message.content
        streamed = [entry.logprob for chunk in own for entry in chunk.logprobs.content]
        assert streamed == pytest.approx([entry.logprob for entry in choice.logprobs.content], abs=1e-4)

    expected = log_probs_after(loaded.setup, loaded.weights, loaded.encode(user("?")))[-1]
    likeliest = whole.choices[1].logprobs.content[0].top_logprobs
    assert [each.logprob for each in likeliest] == pytest.approx(sorted(expected)[:-3:-1], abs=1e-4)
    (text,) = client.completions.create(**options | {"temperature": 0}, prompt="abc", logprobs=1).choices
    assert "".join(text.logprobs.tokens) == text.text
    assert text.logprobs.text_offset == [len("".join(text.logprobs.tokens[:before])) for before in range(6)]
    assert text.logprobs.token_logprobs == [max(each.values()) for each in text.logprobs.top_logprobs]


def check_refusals(client):
    for body, key, status, cause in [
        ({"prompt": "x" * 9000}, KEY, 400, "8192"),
        ({"prompt": "x" * 2**22}, KEY, 413, "bytes"),
        ({"prompt": "x", "n": 9}, KEY, 400, "n: this server's slots and queue hold 8"),
        ({"messages": user("x"), "top_logprobs": 2}, KEY, 400, "needs logprobs"),
        ({"prompt": "x", "logit_bias": {"1": 2}}, KEY, 400, "logit_bias"),
        ({"prompt": "x" * 2**21}, KEY, 400, "characters, and the context is 8192"),
        ({"prompt": "\ud83d"}, KEY, 400, "half of a character"),
        ({"messages": user("\ud83d")}, KEY, 400, "half of a character"),
        ({"messages": user("x"), "tools": [TIDE]}, KEY, 400, "no way to call them"),
        ({"messages": user("x"), "tool_choice": "required"}, KEY, 400, "tool_choice"),
        ({"messages": user("x"), "chat_template_kwargs": {"chat_template": "y"}}, KEY, 400, "not a variable"),
        ({"messages": user("x"), "chat_template_kwargs": {"a": [1]}}, KEY, 400, "chat_template_kwargs"),
        ({"prompt": ""}, KEY, 400, "empty"),
        ({"prompt": "x"}, "wrong", 401, "key"),
    ]:
        route = "chat/completions" if "messages" in body else "completions"
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        answer = httpx.post(f"{client.base_url}{route}", content=json.dumps(body), headers=headers)
        assert answer.status_code == status and cause in answer.json()["error"]["message"]
    assert [httpx.get(root(client), auth=auth).status_code for auth in (None, ("me", KEY))] == [401, 200]


def check_a_full_queue_and_disconnects(client):
    def endless(**more):
        return client.completions.create(model="any", prompt="abc", temperature=0, max_tokens=8000, **more)

    def is_idle():
        return httpx.get(f"{root(client)}health").json() == {"status": "ok", "running": 0, "waiting": 0}

    streams = [endless(stream=True) for _ in range(8)]
    with pytest.raises(openai.RateLimitError):
        endless()
    for stream in streams[4:]:  # Those that wait give up their places while the others still run.
        stream.close()
    wait_for(lambda: httpx.get(f"{root(client)}health").json()["waiting"] == 0)
    streams.append(endless(stream=True))
    for stream in streams:
        stream.close()
    wait_for(is_idle)
    with pytest.raises(openai.APITimeoutError):
        endless(timeout=0.3)
    wait_for(is_idle)


def check_the_chat_page_with_the_key(client, loaded):
    with page_at(root(client), http_credentials={"username": "me", "password": KEY}) as page:
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("New tokens").fill("20")
        page.get_by_role("textbox", name="Message").fill("?")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_text("Cut off: it reached New tokens")).to_be_visible()
        assert page.get_by_test_id("bot").text_content() == loaded.generate("?", max_new_tokens=20)


@settings(derandomize=True)
@given(st.text("abé😀", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=1))
def test_streamed_text_is_never_taken_back(text, stops):
    detokenizer, sent, unsent = Detokenizer(lambda ids: bytes(ids).decode(errors="replace"), []), "", ""
    for byte in [*text.encode(), None]:
        unsent += detokenizer.rest() if byte is None else detokenizer.add(byte)
        piece, is_stopped = stable_prefix(unsent, stops, is_final=byte is None)
        sent, unsent = sent + piece, unsent[len(piece) :]
        if is_stopped:
            break
    assert sent == (text.partition(stops[0])[0] if stops else text)


@pytest.mark.parametrize("spaces_as_marks", [False, True])
def test_each_token_is_decoded_a_bounded_number_of_times(spaces_as_marks):
    tokenizer, decoded = make_tokenizer(spaces_as_marks=spaces_as_marks), []
    ids = tokenizer.encode("the sky <end> is blue, so naive " * 100, add_special_tokens=False)

    def decode(some):
        decoded.extend(some)
        return tokenizer.decode(some, skip_special_tokens=True)

    detokenizer = Detokenizer(decode, [])
    text = "".join(map(detokenizer.add, ids)) + detokenizer.rest()
    assert text == tokenizer.decode(ids, skip_special_tokens=True) and len(decoded) < 6 * len(ids)


@pytest.mark.full
def test_a_tool_calls_round_trip_with_a_model_that_was_tuned_for_it(tmp_path):
    def conversation(port):
        call = {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        turns = [calling, {"role": "tool", "content": "12"}, {"role": "assistant", "content": "At noon."}]
        return {"messages": user(f"Tide at {port}?") + turns, "tools": [TIDE]}

    data = {"chat_template": "chatml", "max_length": 512, "eval": []}
    recipe = tiny.write_project(tmp_path, data=data, train={"batch_size": 1, "steps": 200, "save_every": 200})
    tiny.write_model(tmp_path / "model", hidden_size=64, num_attention_heads=4, max_position_embeddings=1024)
    tiny.write_rows(tmp_path / "train.jsonl", [conversation("Leith")])
    engine = Engine(recipe)
    engine.run("train")
    engine.run("export")
    with serving(f"{engine.dir}/model") as client:
        asked = {"model": "any", "messages": user("Tide at Leith?"), "tools": [TIDE], "temperature": 0}
        (choice,) = client.chat.completions.create(**asked, max_tokens=100).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "tide")
        assert json.loads(call.function.arguments) == {"port": "Leith"}
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
        assert chunks[1].delta.tool_calls[0].function.arguments == call.function.arguments
        assert chunks[-1].finish_reason == "tool_calls"
        assert client.chat.completions.create(**asked, max_tokens=30).choices[0].finish_reason == "length"

        asked["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "12"}]
        (choice,) = client.chat.completions.create(**asked, max_tokens=100).choices
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "At noon.", None)
