"""A request's tokens as pieces of text that never split a character or a stop string."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from tpu_engine.serving.batcher import Batcher, Request


@dataclass
class Refusal(Exception):
    status: int
    message: str
    code: str | None = None


def settled(text: str, stops: Sequence[str], is_final: bool) -> tuple[str, bool]:
    """The part of `text` that no later token can change, and whether a stop string ends it."""
    text = text if is_final else text.rstrip("\ufffd")
    if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
        return text[: min(found)], True
    begun = (size for stop in stops for size in range(len(stop)) if not is_final and text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)], False


class Answer:
    """Joins the queue when it is made, so that a refusal comes before any byte of a stream."""

    def __init__(
        self,
        batcher: Batcher,
        prompt: list[int],
        max_tokens: int | None,
        temperature: float,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stops: Sequence[str] = (),
        continues: bool = False,
    ) -> None:
        context, loop = batcher.model.context, asyncio.get_running_loop()
        if len(prompt) + (max_tokens or 1) > context:
            asked = f"the prompt has {len(prompt)} tokens and {max_tokens or 1} more are asked for"
            raise Refusal(400, f"The context is {context} tokens; {asked}.", "context_length_exceeded")
        self.model, self.stops, self.finish_reason = batcher.model, stops, ""
        # Some tokenizers drop the first token's space, which a continuation of the prompt needs.
        self.lead = prompt[-4:] if continues and not batcher.model.setup.arch.encoder else []
        self.ids: list[int] = []
        self.inbox: asyncio.Queue[int | str] = asyncio.Queue()

        def emit(item: int | str) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.inbox.put_nowait, item)

        drawn = secrets.randbits(32) if seed is None else seed % 2**32
        self.request = Request(prompt, max_tokens or context - len(prompt), temperature, top_k, top_p, drawn, emit)
        if not batcher.submit(self.request):
            raise Refusal(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")

    def cancel(self) -> None:
        self.request.cancelled = True

    async def pieces(self) -> AsyncGenerator[str]:
        sent = skipped = len(self._decode(self.lead))
        try:
            while not self.finish_reason:
                if (item := await self.inbox.get()) == "error":
                    raise Refusal(500, "Generation failed; the server's log has the cause.")
                if isinstance(item, int):
                    self.ids.append(item)
                text = self._decode(self.lead + [token for token in self.ids if token not in self.model.stop_ids])
                text, is_stopped = settled(text[skipped:], self.stops, isinstance(item, str))
                self.finish_reason = "stop" if is_stopped else item if isinstance(item, str) else ""
                if piece := text[sent - skipped :]:
                    sent += len(piece)
                    yield piece
        finally:
            self.cancel()

    def usage(self) -> dict[str, int]:
        read, written = len(self.request.prompt), len(self.ids)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _decode(self, ids: list[int]) -> str:
        return self.model.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
