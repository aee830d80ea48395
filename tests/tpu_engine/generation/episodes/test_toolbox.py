"""Tools and environments are called as TRL calls them, and a slow or failing call harms only itself."""

import asyncio
import sqlite3
import threading

import pytest

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.generation import user_calls
from tpu_engine.generation.episodes.toolbox import Toolbox
from tpu_engine.generation.user_calls import start
from tpu_engine.recipe.agent import AgentKeys


def toolbox_of(*tools, environment=None, timeout=60):
    loaded = {f"/a.py:t{number}": tool for number, tool in enumerate(tools)}
    named = environment and "/a.py:Env"
    agent = AgentKeys(tools=list(loaded), environment=named, tool_timeout=timeout)
    return Toolbox(agent, loaded | {named: environment}, ["SHOP_KEY"])


def opened(toolbox, **columns):
    return start(toolbox.open({"prompt": "Hi.", "answer": None, "columns": columns})).result()


def results(session, *names):
    return start(session.run([ToolCall(name, {}) for name in names])).result()


def test_the_model_reads_no_secret(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "k-0123456789")

    class Shop:
        def reset(self, **_):
            return " You are k-0123456789."

        def echoes(self):
            """Return the request."""
            return {"key": "k-0123456789"}

        def fails(self):
            """Raise with the address."""
            raise OSError("403 for /stock?key=k-0123456789")

    session, prompt = opened(toolbox_of(environment=Shop))
    assert prompt[-1]["content"] == "Hi. You are <SHOP_KEY>."
    texts = [result.text for result in results(session, "echoes", "fails")]
    assert texts == ["{'key': '<SHOP_KEY>'}", "{'error': '403 for /stock?key=<SHOP_KEY>'}"]


def test_a_call_that_hangs_or_fails_gives_an_error_and_the_next_one_runs():
    released = threading.Event()

    def hangs():
        """Hang."""
        released.wait()

    async def sleeps():
        """Sleep."""
        await asyncio.sleep(600)

    def exits():
        """Exit."""
        raise SystemExit(3)

    def blocks():
        """Give blocks."""
        return [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

    toolbox = toolbox_of(hangs, sleeps, exits, blocks, timeout=0.5)
    session, _ = opened(toolbox)
    late = ("{'error': 'no result within 0.5 s'}", True)
    found = results(session, "sleeps", "hangs", "exits", "blocks")
    assert found == [late, late, ("{'error': 'SystemExit(3)'}", True), ("ab", False)]
    toolbox.close(session)
    assert opened(toolbox)[0] is not session
    released.set()


def test_the_calls_of_different_episodes_run_at_the_same_time():
    barrier = threading.Barrier(64, timeout=60)

    def meets():
        """Wait for the others."""
        return barrier.wait()

    toolbox = toolbox_of(meets)
    calls = [start(opened(toolbox)[0].run([ToolCall("meets", {})])) for _ in range(64)]
    assert sorted(int(call.result()[0].text) for call in calls) == list(range(64))


class Store:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, prompt, **columns):
        self.columns = columns
        return f" {prompt[0]['role']}"

    def count(self) -> int:
        """Count."""
        return self.database.execute("select 3").fetchone()[0]


def test_a_rows_column_chooses_its_environment_which_keeps_its_thread_and_is_used_again():
    toolbox = toolbox_of(environment={"store": Store})
    session, prompt = opened(toolbox, environment="store", size=2)
    assert (prompt, session.environment.columns) == ([{"role": "user", "content": "Hi. user"}], {"size": 2})
    assert results(session, "count") == [("3", False)]
    toolbox.close(session)
    assert opened(toolbox, environment="store")[0] is session
    with pytest.raises(BadInput, match=r"environment is 'shop', and /a\.py:Env has only store"):
        opened(toolbox, environment="shop")


def test_a_reset_is_tried_again(monkeypatch):
    monkeypatch.setattr(user_calls, "RETRY_DELAYS", (0, 0))
    failures = [ConnectionError("down")] * 5

    class Flaky:
        def reset(self, **columns):
            if failures:
                raise failures.pop()

    toolbox = toolbox_of(environment=Flaky)
    with pytest.raises(PodtuneError, match="Env failed: ConnectionError: down"):
        opened(toolbox)
    assert opened(toolbox)[1] == [{"role": "user", "content": "Hi."}]


@pytest.mark.parametrize(
    ("toolbox", "cause"),
    [
        (toolbox_of(lambda x: x), "cannot be described"),
        (toolbox_of(environment=object), "has no method reset"),
        (toolbox_of(Store.count, environment=Store), "another tool is called count"),
    ],
)
def test_what_is_no_tool_or_environment_is_refused(toolbox, cause):
    with pytest.raises(BadInput, match=cause):
        opened(toolbox)
