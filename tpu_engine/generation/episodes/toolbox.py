"""A recipe's tools and environments are loaded and called here, as TRL's GRPO trainer calls them."""

import asyncio
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.format import as_turns
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import BadInput
from tpu_engine.generation.user_calls import CallThread, TimeIsUp, is_async, retried_async, within
from tpu_engine.recipe.agent import AgentKeys
from tpu_engine.recipe.credentials import redacted
from tpu_engine.storage.user_modules import blaming_user_code

RESET_SECONDS = 600  # Making an environment, or resetting it, may take so long.
NOT_TOOLS = ("reset", "get_reward")


class ToolResult(NamedTuple):
    text: str
    is_error: bool


class Session:
    """A session has the tools of one episode at a time, and its environment.

    All of its plain functions run on one thread, so an environment may hold what is bound to one, as SQLite is.
    """

    def __init__(self, kind: str | None, timeout: float, secrets: Sequence[str]) -> None:
        self.kind = kind  # This is the row's `environment`, if the recipe names a dict of them.
        self.timeout = timeout
        self.secrets = secrets
        self.thread = CallThread()
        self.environment: Any = None
        self.tools: dict[str, Callable[..., Any]] = {}
        self.schemas: list[FunctionJson] = []
        self.has_timed_out = False  # If so, a call may still be changing the environment.

    async def call(self, function: Callable[..., Any], arguments: dict[str, Any], seconds: float) -> Any:
        action = partial(function, **copy.deepcopy(arguments))
        try:
            return await within(seconds, action() if is_async(function) else self.thread.call(action))
        except TimeIsUp:
            self.has_timed_out = True
            self.thread.close()
            self.thread = CallThread()
            raise

    async def run(self, calls: list[ToolCall]) -> list[ToolResult]:
        """Run a turn's calls: the plain ones in turn, and then the async ones together."""
        waits = [is_async(self.tools.get(call.name)) for call in calls]
        results = {place: await self._run(call) for place, call in enumerate(calls) if not waits[place]}
        later = [place for place in range(len(calls)) if waits[place]]
        results |= zip(later, await asyncio.gather(*(self._run(calls[place]) for place in later)), strict=True)
        return [results[place] for place in range(len(calls))]

    async def _run(self, call: ToolCall) -> ToolResult:
        try:
            if call.name not in self.tools:
                raise ValueError(f"Tool {call.name} not found.")
            result = await self.call(self.tools[call.name], call.arguments, self.timeout)
            return ToolResult(redacted(_as_text(result), self.secrets), False)
        except (Exception, SystemExit) as error:
            return ToolResult(str({"error": redacted(str(error), self.secrets)}), True)


class Toolbox:
    """A toolbox opens a session for each episode. Later steps use the sessions of earlier ones again."""

    def __init__(self, agent: AgentKeys, loaded: dict[str, Any], secrets: Sequence[str]) -> None:
        """`loaded` has what each FILE.py:NAME stands for. The model never reads the values of the named secrets."""
        self.agent = agent
        self.secrets = secrets
        self.tools = [(name, loaded[name]) for name in agent.tools]
        self.factories: Any = loaded[agent.environment] if agent.environment else None
        self.idle: dict[str | None, list[Session]] = defaultdict(list)
        self.opening = asyncio.Lock()  # A reset may seed `random`, which all threads share. So they take turns.

    async def open(self, note: PromptNote) -> tuple[Session, list[Message]]:
        """Return a session for this row, and the episode's prompt."""
        async with self.opening:
            return await retried_async(partial(self._open, note))

    def close(self, session: Session) -> None:
        if session.has_timed_out:
            session.thread.close()
        else:
            self.idle[session.kind].append(session)

    async def _open(self, note: PromptNote) -> tuple[Session, list[Message]]:
        *earlier, last = as_turns(note["prompt"])
        columns = {"prompt": [*earlier, last], **note["columns"]}
        kind = None
        if isinstance(self.factories, dict):
            kind = columns.pop("environment", None)
            if kind not in list(self.factories):
                known = ", ".join(map(str, self.factories))
                raise BadInput(f"a row's environment is {kind!r}, and {self.agent.environment} has only {known}")
        session = self.idle[kind].pop() if self.idle[kind] else await self._new_session(kind)
        if self.agent.environment:
            with blaming_user_code(self.agent.environment):
                observation = await session.call(session.environment.reset, columns, RESET_SECONDS)
                if observation is not None:
                    last = last | {"content": last["content"] + redacted(_as_text(observation), self.secrets)}
        return session, [*earlier, last]

    async def _new_session(self, kind: str | None) -> Session:
        session = Session(kind, self.agent.tool_timeout, self.secrets)
        tools = list(self.tools)
        if named := self.agent.environment:
            with blaming_user_code(named):
                factory = self.factories[kind] if isinstance(self.factories, dict) else self.factories
                session.environment = await session.call(factory, {}, RESET_SECONDS)
            if not callable(getattr(session.environment, "reset", None)):
                raise BadInput(f"{named} has no method reset, which an environment needs")
            # Looking at the instance would run its properties.
            methods = [name for name, _ in inspect.getmembers(type(session.environment), inspect.isfunction)]
            public = [name for name in methods if not name.startswith("_") and name not in NOT_TOOLS]
            tools += [(f"{named}.{name}", getattr(session.environment, name)) for name in public]
        for source, function in tools:
            schema = _schema_of(source, function)
            name = schema["function"]["name"]
            if name in session.tools:
                raise BadInput(f"{source}: another tool is called {name} too")
            session.tools[name] = function
            session.schemas.append(schema)
        return session


def _schema_of(source: str, function: Callable[..., Any]) -> FunctionJson:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        remedy = "A tool needs type hints, and a docstring with an `Args:` line for each argument"
        raise BadInput(f"{source} cannot be described to the model: {error}. {remedy}") from None


def _as_text(result: Any) -> str:
    """Return a result as the model reads it. A list of content blocks gives their text."""
    is_blocks = isinstance(result, list) and result and all(isinstance(x, dict) and "type" in x for x in result)
    if is_blocks and any(block["type"] == "image" for block in result):
        raise TypeError("an episode cannot hold an image")
    if is_blocks and all(block["type"] == "text" for block in result):
        return "".join(block["text"] for block in result)
    return str(result)
