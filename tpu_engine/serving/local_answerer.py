"""This answerer holds the model of `podtune generate` on this machine's devices."""

from collections.abc import Iterator
from functools import cached_property

from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.errors import BadInput
from tpu_engine.generation.synthetic.on_devices import replies_to, sample_into, shape_for
from tpu_engine.generation.synthetic.samples import read_samples, write_prompts
from tpu_engine.inference import LoadedModel, content_digest, load
from tpu_engine.protocol.progress import Progress
from tpu_engine.serving.answer_file import AnswerSettings, Prompts
from tpu_engine.serving.output_file import hidden_beside
from tpu_engine.storage import store

USUAL_BATCH_SIZE = 16


class LocalAnswerer:
    def __init__(self, settings: AnswerSettings, output: str, batch_size: int | None = None) -> None:
        self.settings = settings
        self.batch_size = batch_size or USUAL_BATCH_SIZE
        self.has_images = False
        # A bucket's file cannot grow, so until it is whole its answers are kept in parts.
        self.work_folder = None if store.is_local(output) else hidden_beside(output, "parts")

    @cached_property
    def _first_digest(self) -> str:
        return content_digest(self.settings.model, self.settings.adapter)

    @cached_property
    def _model(self) -> LoadedModel:
        settings = self.settings
        before = self.digest()
        model = load(settings.model, dtype=settings.dtype, adapter=settings.adapter, images=self.has_images)
        if content_digest(settings.model, settings.adapter) != before:
            raise BadInput(f"{settings.model} changed while it was being loaded; run the same command again")
        return model

    def digest(self) -> str:
        return self._first_digest

    def prompter(self, has_images: bool) -> LoadedModel:
        self.has_images = has_images
        return self._model

    def replies(self, prompts: Prompts) -> Iterator[list[Reply]]:
        if self.work_folder:
            return self._through_parts(prompts, self.work_folder)
        count = 0
        longest = 0
        for prompt in prompts():
            count += 1
            longest = max(longest, len(prompt["ids"]))
        return self._as_they_come(prompts, count, longest)

    def discard_work(self) -> None:
        if self.work_folder:
            store.remove(self.work_folder)

    def _as_they_come(self, prompts: Prompts, count: int, longest: int) -> Iterator[list[Reply]]:
        draws = self.settings.draws
        shape = shape_for(self.batch_size, draws, count, longest)
        progress = Progress("answering", count)
        for group in replies_to(self._model.decoding, self._model.chat, prompts(), draws, shape):
            progress.advance()
            yield group

    def _through_parts(self, prompts: Prompts, work_folder: str) -> Iterator[list[Reply]]:
        draws = self.settings.draws
        file = write_prompts(store.join(work_folder, "prompts.jsonl"), prompts())
        key = store.digest([self.digest(), self.settings.dtype, file.digest, draws.model_dump()])
        folder = store.join(work_folder, key)
        shape = shape_for(self.batch_size, draws, file.count, file.longest)
        sample_into(folder, self._model.decoding, self._model.chat, file, draws, shape)
        return read_samples(folder)
