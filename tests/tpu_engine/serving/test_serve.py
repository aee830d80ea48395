import contextlib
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
from tests.waiting import free_port, kill_tree, wait_for
from tpu_engine.inference import load
from tpu_engine.serving.text import stable_prefix

KEY = "sesame"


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
    # Tied and random, it repeats its last token for ever when greedy, and writes stray bytes when not.
    return tiny.write_model(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, "--slots", "4", "--queue", "4") as client:
        yield client


def test_the_api(client, model):
    """One test, so that one server serves it all."""
    check_requests_get_what_they_would_get_alone(client, load(model))
    check_refusals(client)
    check_a_full_queue_and_disconnects(client)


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


def check_refusals(client):
    for body, key, status, cause in [
        ({"prompt": "x" * 9000}, KEY, 400, "8192"),
        ({"prompt": "x" * 2**22}, KEY, 413, "bytes"),
        ({"prompt": "x", "n": 2}, KEY, 400, "n:"),
        ({"prompt": "x", "logit_bias": {"1": 2}}, KEY, 400, "logit_bias"),
        ({"prompt": ""}, KEY, 400, "empty"),
        ({"prompt": "x"}, "wrong", 401, "key"),
    ]:
        answer = httpx.post(f"{client.base_url}completions", json=body, headers={"Authorization": f"Bearer {key}"})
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
    for stream in streams:
        stream.close()
    wait_for(is_idle, 60)
    with pytest.raises(openai.APITimeoutError):
        endless(timeout=0.3)
    wait_for(is_idle, 60)


@settings(derandomize=True)
@given(st.text("abé😀", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=1))
def test_streamed_text_is_never_taken_back(text, stops):
    content, sent = text.encode(), ""
    for size in range(len(content) + 1):
        now, is_stopped = stable_prefix(content[:size].decode(errors="replace"), stops, size == len(content))
        assert now.startswith(sent) and "\ufffd" not in now
        sent = now
        if is_stopped:
            break
    assert sent == (text.partition(stops[0])[0] if stops else text)


@pytest.mark.full
def test_smollm2_through_the_openai_client_and_the_page(reference, tmp_path):
    source, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", user("Repeat: 你好 😀 你好 😀 你好 😀")
    expected = reference("causal.greedy_chat", folder=source, messages=messages, most=32)
    with serving(source) as client:
        options = {"model": source, "messages": messages, "temperature": 0, "max_tokens": 32}
        pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**options, stream=True)]
        assert "".join(pieces) == client.chat.completions.create(**options).choices[0].message.content == expected
        assert not expected.isascii() and not any("\ufffd" in piece for piece in pieces[:-2])

        markup = "Repeat: <img src=x id=planted> <b>hi</b>"
        with page_at(root(client), http_credentials={"username": "me", "password": KEY}) as page:
            page.get_by_label("number input for New tokens").fill("12")
            page.get_by_label("Message").first.fill(markup)
            page.keyboard.press("Enter")
            expect(page.get_by_test_id("bot")).not_to_be_empty(timeout=120_000)
            page.screenshot(path=tmp_path / "chat.png")
            assert markup in page.get_by_test_id("user").inner_text() and not page.locator("#planted").count()
            page.get_by_role("tab", name="Plain prompt").click()
            page.get_by_label("Prompt", exact=True).fill("One, two,")
            page.get_by_role("button", name="Continue").click()
            expect(page.get_by_label("Continuation")).not_to_have_value("", timeout=120_000)
