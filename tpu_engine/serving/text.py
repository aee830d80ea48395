"""Stream a request's tokens as pieces of text that never split a character or a stop string."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence

from tpu_engine.data.chat.reply_reader import Delta, partial_match_length
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.generation.batcher import Batcher, GenerationRequest, NewToken
from tpu_engine.generation.sequences import FinishReason, TokenSequence
from tpu_engine.inference import LoadedModel
from tpu_engine.serving.bodies import Refusal

MAX_HELD_TOKENS = 64


def stable_prefix(text: str, stops: Sequence[str], is_final: bool) -> tuple[str, bool]:
    """Return the part of `text` that no later token can change, and whether a stop string ends it."""
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)], True
    if is_final:
        return text, False
    return text[: len(text) - partial_match_length(text, stops)], False


class Detokenizer:
    """This gives the text that each token adds. It decodes only the last few tokens, so an answer takes linear time."""

    def __init__(self, decode: Callable[[list[int]], str], lead: list[int]) -> None:
        self.decode = decode
        self.given = lead  # These were given last, and lead each decoding: some tokenizers drop a first token's space.
        self.held: list[int] = []

    def add(self, token: int) -> str:
        self.held.append(token)
        text = self.rest()
        is_incomplete = not text or text.endswith("\ufffd")  # The tokens may be only a character's first bytes.
        if is_incomplete and len(self.held) < MAX_HELD_TOKENS:
            return ""
        self.given = self.held if text else self.given
        self.held = []
        return text

    def rest(self) -> str:
        """Return the text of the tokens that are held back."""
        return self.decode(self.given + self.held)[len(self.decode(self.given)) :]


class StreamedAnswer:
    """This is the answer to one sequence. It comes once its `request` has been submitted to the batcher."""

    def __init__(
        self,
        model: LoadedModel,
        batcher: Batcher,
        sequence: TokenSequence,
        stops: Sequence[str] = (),
        is_raw: bool = False,
        tools: list[FunctionJson] | None = None,
    ) -> None:
        prompt = list(sequence.tokens)
        self.batcher = batcher
        self.stops = stops
        self.finish_reason: FinishReason | None = None
        # Some tokenizers drop the first token's space, which a continuation of the prompt needs.
        self.lead = prompt[-4:] if is_raw and not model.setup.arch.encoder else []
        self.reader = model.chat.reader(prompt, tools, is_raw)
        self.tokens: list[NewToken] = []
        self.inbox: asyncio.Queue[NewToken | FinishReason] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(item: NewToken | FinishReason) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.inbox.put_nowait, item)

        self.request = GenerationRequest(sequence, emit)

    def cancel(self) -> None:
        self.batcher.cancel(self.request)

    def stop(self) -> None:
        """Cancel the request, and end `pieces` even if no further token comes."""
        self.cancel()
        self.inbox.put_nowait(FinishReason.STOP)

    async def pieces(self) -> AsyncGenerator[Delta]:
        """Yield the reasoning and the answer as they come. A stop string counts in the answer alone."""
        detokenizer = Detokenizer(self.reader.text.decode, self.lead)
        unsent = ""
        try:
            while self.finish_reason is None:
                item = await self.inbox.get()
                if item is FinishReason.ERROR:
                    raise Refusal(500, "Generation failed; the server's log has the cause.")
                if isinstance(item, FinishReason):
                    self.finish_reason = item
                    deltas = [self.reader.feed(detokenizer.rest()), self.reader.finish(item is FinishReason.LENGTH)]
                else:
                    self.tokens.append(item)
                    deltas = [self.reader.feed(detokenizer.add(item.id))]
                reasoning = "".join(delta.reasoning for delta in deltas)
                unsent += "".join(delta.content for delta in deltas)
                content, is_stopped = stable_prefix(unsent, self.stops, is_final=self.finish_reason is not None)
                if not is_stopped and self.finish_reason is None:  # The reader holds white space back.
                    whole, is_stopped = stable_prefix(unsent + self.reader.held_space, self.stops, is_final=False)
                    content = whole if is_stopped else content
                if is_stopped:
                    self.finish_reason = FinishReason.STOP
                unsent = unsent[len(content) :]
                if reasoning or content:
                    yield Delta(reasoning, content)
        finally:
            self.cancel()
