"""A trajectory records one episode, as messages and as the very tokens that the model read and wrote."""

from dataclasses import dataclass, field
from typing import Any

from tpu_engine.data.chat.format import Prompt, as_turns
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.images.decode import Picture
from tpu_engine.data.images.patches import patches_of
from tpu_engine.data.rows import PromptNote
from tpu_engine.generation.sequences import Completion


@dataclass(eq=False)
class Trajectory:
    note: PromptNote
    prompt: Prompt  # It ends with the environment's first observation, if there is one.
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)  # These follow the prompt: the model's turns, and the results.
    sampled_at: list[int] = field(default_factory=list)  # The model wrote the tokens at these places in `ids`.
    log_probs: list[float] = field(default_factory=list)  # This and the next have an entry for each of those.
    candidates: list[list[int]] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # These follow the prompt, in the form that TRL has.
    replies: list[Reply] = field(default_factory=list)
    calls: int = 0  # So many were run.
    errors: int = 0  # So many of those failed or ran out of time.
    session: Any = None  # Only the host that runs its tools has this `Session`.
    given_pictures: list[Picture] = field(default_factory=list)  # An episode without ids has its images here.

    @property
    def conversation(self) -> list[Message]:
        return [*as_turns(self.prompt), *self.messages]

    @property
    def pictures(self) -> list[Picture]:
        return self.given_pictures or [image.picture for image in patches_of(self.prompt_ids)]

    @property
    def is_cut(self) -> bool:
        return self.replies[-1].is_cut

    def add_turn(self, answer: Completion, reply: Reply) -> None:
        self.sampled_at += range(len(self.ids), len(self.ids) + len(answer.ids))
        self.ids += answer.ids
        self.log_probs += answer.log_probs
        self.candidates += answer.candidates
        self.replies.append(reply)
        self.messages.append(reply.as_message())

    def add_results(self, results: list[str], ids: list[int]) -> None:
        """Add the results of the last turn's calls, with the tokens that hold them and open the next turn."""
        pairs = zip(self.replies[-1].calls, results, strict=True)
        self.messages += [{"role": "tool", "name": call.name, "content": result} for call, result in pairs]
        self.ids += ids
