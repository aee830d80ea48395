"""The chat page in Chromium, on the real API. The test writes each token, and so decides what comes when."""

import asyncio
import contextlib
import queue
import socket
import threading
from dataclasses import replace

import pytest
import uvicorn
from playwright.sync_api import expect

from tests.browser import page_at
from tests.tpu_engine.serving.test_asking import CHANNELS, write_speaker
from tests.waiting import wait_for
from tpu_engine.generation.batcher import NewToken
from tpu_engine.generation.sequences import FinishReason
from tpu_engine.inference import load
from tpu_engine.serving.api import make_api
from tpu_engine.serving.chat_page import mount_page

MARKUP = "<img src=x id=planted> a &amp; b & $name"
CODE = (
    'def area(r):\n    """In m&sup2;:\n    ```\n    """\n\n\treturn 3.14 * r**2 if r < 10 else "' + "wide " * 20 + '"'
)
ANSWER = f"Use this, {MARKUP}:\n```python\n{CODE}\n```\n1. Then:\n   ~~~\n     indented\n   ~~~\n    Done."
THINKS = "<|channel>thought\nPi r squared.\n<channel|>"


class ScriptedServer:
    """This serves the API and the page, and stands in for the batcher."""

    capacity = 1

    def __init__(self, model):
        self.model = model
        self.requests = queue.SimpleQueue()
        self.is_full = False
        app = make_api(model, self, "model")
        mount_page(app, model, f"runs/{MARKUP}")
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/"
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        self.loop = asyncio.new_event_loop()

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self.loop.run_until_complete, args=[self.server.serve([self.listener])])
        thread.start()
        try:
            yield self
        finally:
            self.server.should_exit = True
            thread.join()
            self.loop.close()

    def submit(self, requests):
        (request,) = requests
        if not self.is_full:
            self.requests.put(request)
        return not self.is_full

    def cancel(self, request):
        request.cancelled = True

    def cut_connections(self):
        for connection in list(self.server.server_state.connections):
            self.loop.call_soon_threadsafe(connection.transport.abort)

    def next_request(self, *turns):
        """The next request, which must have these turns of the user's and the model's, if any are given."""
        request = self.requests.get(timeout=120)
        if turns:
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
            assert request.sequence.tokens == self.model.encode(messages), self.model.tokenizer.decode(
                request.sequence.tokens
            )
        return request

    def write(self, request, text, end=None):
        for token in self.model.tokenizer.encode(text, add_special_tokens=False):
            request.emit(NewToken(token, None))
        if end:
            request.emit(end)


class Chat:
    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.box = page.get_by_role("textbox", name="Message")
        self.questions = page.get_by_test_id("user")
        self.answer = page.get_by_test_id("bot").last
        self.last = page.get_by_role("article").last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def copied_by(self, button):
        button.click()
        expect(button).to_have_text("Copied")
        return self.page.evaluate("readClipboard()")

    def start_anew(self):
        self.page.evaluate("sessionStorage.clear()")
        self.page.reload()
        assert self.server.requests.empty()


@pytest.fixture
def model(tmp_path):
    marks = ["<|channel>", "<channel|>"]
    return replace(load(write_speaker(tmp_path / "model", marks, CHANNELS, marks)), context=512)


@pytest.mark.full
def test_the_chat_page(model, tmp_path):
    """One test, so that one browser sees it all."""
    permissions = ["clipboard-read", "clipboard-write"]
    with ScriptedServer(model).running() as server, page_at(server.url, permissions=permissions) as page:
        errors = []
        page.on("pageerror", errors.append)
        page.add_init_script("window.readClipboard = navigator.clipboard.readText.bind(navigator.clipboard)")
        chat = Chat(page, server)
        for check in (
            check_no_question_is_erased,
            check_a_refusal_keeps_the_question_and_spoils_no_later_one,
            check_a_network_cut_and_a_reload,
            check_clear_can_be_undone,
            check_a_plain_prompt,
        ):
            chat.start_anew()
            check(chat, server)
        for width, height in ((1280, 720), (390, 664)):
            page.set_viewport_size({"width": width, "height": height})
            chat.start_anew()
            check_code_reasoning_and_a_cut_answer(chat, server)
            expect(chat.box).to_be_in_viewport(ratio=1)
            expect(chat.button("Send")).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.screenshot(path=tmp_path / f"chat-{width}.png")
            page.add_init_script("delete Navigator.prototype.clipboard")  # So it is off localhost and HTTPS.
        assert not errors
        model.tokenizer.chat_template = None
        with ScriptedServer(model).running() as without_chat:
            page.route(f"{without_chat.url}**", lambda route: route.continue_())
            page.goto(without_chat.url)
            expect(page.get_by_role("tab")).to_have_text(["Plain prompt"])
            expect(chat.button("Continue")).to_be_visible()


def check_no_question_is_erased(chat, server):
    chat.box.fill("first")
    chat.button("Send").dblclick()
    first = server.next_request("first")
    chat.send("second")  # No token has come yet.
    second = server.next_request("first\n\nsecond")
    wait_for(lambda: first.cancelled)
    server.write(second, "Half")
    expect(chat.answer).to_have_text("Half")

    for empty in ("", " \n "):
        chat.send(empty)
        chat.button("Send").click()
    chat.box.fill("typed meanwhile")
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat.box.press("Shift+Enter")
    server.write(second, " and whole.", FinishReason.STOP)
    expect(chat.answer).to_have_text("Half and whole.")
    expect(chat.button("Stop")).to_be_disabled()
    expect(chat.last).not_to_contain_text("Cut off")
    expect(chat.box).to_have_value("typed meanwhile\n")
    expect(chat.questions).to_have_text(["first", "second"])

    chat.send("third")
    third = server.next_request("first\n\nsecond", "Half and whole.", "third")
    server.write(third, "Part")
    expect(chat.answer).to_have_text("Part")
    chat.button("Stop").click()
    expect(chat.last).to_contain_text("Cut off: you stopped it")
    wait_for(lambda: third.cancelled)

    chat.page.get_by_label("Temperature").fill("9")
    chat.send("too hot")
    expect(chat.box).to_have_value("too hot")


def check_a_refusal_keeps_the_question_and_spoils_no_later_one(chat, server):
    chat.send("x" * 600)
    expect(chat.last).to_contain_text("Refused: The context is 512 tokens")
    server.is_full = True
    chat.send("short")
    expect(chat.last).to_contain_text("Failed: The server's queue is full")
    server.is_full = False
    chat.button("Retry").dblclick()
    request = server.next_request("short")
    assert request.sequence.sampling.max_new_tokens == 512 - len(request.sequence.tokens)
    server.write(request, "So", FinishReason.ERROR)
    expect(chat.last).to_contain_text("Failed: Generation failed")
    expect(chat.questions).to_have_text(["x" * 600, "short"])


def check_a_network_cut_and_a_reload(chat, server):
    chat.send("one")
    server.write(server.next_request("one"), "Begun")
    expect(chat.answer).to_have_text("Begun")
    server.cut_connections()
    expect(chat.last).to_contain_text("Cut off: the connection was lost")
    expect(chat.answer).to_have_text("Begun")

    chat.page.context.set_offline(True)
    chat.send("two")
    expect(chat.last).to_contain_text("Cut off: the connection was lost")
    chat.page.context.set_offline(False)
    chat.button("Retry").click()
    request = server.next_request("one", "Begun", "two")
    server.write(request, "Again")
    expect(chat.answer).to_have_text("Again")

    chat.box.fill("  not sent\nyet")
    chat.page.get_by_label("Temperature").fill("0.25")
    chat.page.reload()
    wait_for(lambda: request.cancelled)
    expect(chat.questions).to_have_text(["one", "two"])
    expect(chat.last).to_contain_text("Cut off")
    chat.button("Send").click()
    assert server.next_request("one", "Begun", "two", "Again", "  not sent\nyet").sequence.sampling.temperature == 0.25
    chat.page.reload()
    expect(chat.questions).to_have_count(3)
    expect(chat.box).to_have_value("")


def check_clear_can_be_undone(chat, server):
    chat.send("one")
    request = server.next_request("one")
    chat.box.fill("draft")
    chat.button("Clear").dblclick()
    wait_for(lambda: request.cancelled)
    expect(chat.questions).to_have_count(0)
    expect(chat.box).to_have_value("draft")
    chat.button("Undo").click()
    expect(chat.questions).to_have_text(["one"])
    chat.button("Clear").click()
    chat.button("Send").click()
    server.next_request("draft")


def check_a_plain_prompt(chat, server):
    page = chat.page
    page.get_by_role("tab", name="Plain prompt").click()
    page.get_by_label("Prompt", exact=True).fill("if x:")
    chat.button("Continue").dblclick()
    request = server.next_request()
    assert server.model.tokenizer.decode(request.sequence.tokens) == "if x:"
    server.write(request, "\n    y = <b>", FinishReason.LENGTH)
    expect(page.get_by_role("status")).to_contain_text("Cut off: it reached New tokens")
    page.reload()
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("if x:")
    expect(page.get_by_role("textbox", name="Continuation")).to_have_value("\n    y = <b>")


def check_code_reasoning_and_a_cut_answer(chat, server):
    question = f"    if r:\n        {MARKUP}"
    chat.send(question)
    request = server.next_request(question)
    server.write(request, THINKS + ANSWER[:3])
    expect(chat.answer).to_have_text(ANSWER[:3])
    reasoning = chat.page.get_by_text("Pi r squared.")
    expect(reasoning).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    server.write(request, ANSWER[3:], FinishReason.LENGTH)
    expect(chat.last).to_contain_text("Cut off: it reached New tokens")
    expect(reasoning).to_be_visible()

    assert chat.questions.inner_text() == question  # This is the text as it is laid out.
    assert chat.answer.locator("pre").all_inner_texts() == [CODE, "  indented"]
    assert chat.answer.inner_text().endswith("\n    Done.")
    assert not chat.page.locator("#planted").count()
    expect(chat.page.get_by_role("heading")).to_have_text(f"runs/{MARKUP}")
    assert chat.copied_by(chat.button("Copy message")) == question
    assert chat.copied_by(chat.button("Copy code").first) == CODE
    assert chat.copied_by(chat.button("Copy answer")) == ANSWER
