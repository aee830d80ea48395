"""A request's tokens as pieces of text that never split a character or a stop string."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence

from tpu_engine.serving.batcher import Batcher, FinishReason, GenerationRequest
from tpu_engine.serving.refusal import Refusal


def stable_prefix(text: str, stops: Sequence[str], is_final: bool) -> tuple[str, bool]:
    """The part of `text` that no later token can change, and whether a stop string ends it."""
    if not is_final:
        text = text.rstrip("\ufffd")  # The first bytes of a character.
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)], True
    if is_final:
        return text, False
    begun_stops = (size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun_stops, default=0)], False


class StreamedAnswer:
    """One request's answer. It joins the queue when it is made, so that a refusal comes before any byte of a stream."""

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
        context = batcher.model.context
        if len(prompt) + (max_tokens or 1) > context:
            asked = f"the prompt has {len(prompt)} tokens and {max_tokens or 1} more are asked for"
            raise Refusal(400, f"The context is {context} tokens; {asked}.", "context_length_exceeded")
        self.model = batcher.model
        self.stops = stops
        self.finish_reason: FinishReason | None = None
        # Some tokenizers drop the first token's space, which a continuation of the prompt needs.
        self.lead = prompt[-4:] if continues and not batcher.model.setup.arch.encoder else []
        self.ids: list[int] = []
        self.inbox: asyncio.Queue[int | FinishReason] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(item: int | FinishReason) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.inbox.put_nowait, item)

        seed = secrets.randbits(32) if seed is None else seed % 2**32
        max_tokens = max_tokens or context - len(prompt)
        self.request = GenerationRequest(prompt, max_tokens, temperature, top_k, top_p, seed, emit)
        if not batcher.submit(self.request):
            raise Refusal(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")

    def cancel(self) -> None:
        self.request.cancelled = True

    async def pieces(self) -> AsyncGenerator[str]:
        lead_length = len(self._decode(self.lead))
        sent = 0
        try:
            while self.finish_reason is None:
                item = await self.inbox.get()
                if item is FinishReason.ERROR:
                    raise Refusal(500, "Generation failed; the server's log has the cause.")
                if isinstance(item, FinishReason):
                    self.finish_reason = item
                else:
                    self.ids.append(item)
                shown = [token for token in self.ids if token not in self.model.stop_ids]
                text = self._decode(self.lead + shown)[lead_length:]
                text, is_stopped = stable_prefix(text, self.stops, is_final=self.finish_reason is not None)
                if is_stopped:
                    self.finish_reason = FinishReason.STOP
                if piece := text[sent:]:
                    sent += len(piece)
                    yield piece
        finally:
            self.cancel()

    def usage(self) -> dict[str, int]:
        read = len(self.request.prompt)
        written = len(self.ids)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _decode(self, ids: list[int]) -> str:
        return self.model.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
