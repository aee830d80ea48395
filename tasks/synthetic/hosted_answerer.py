"""This answerer has a recipe's hosts answer a file for the `generate` flow, through the recipe's store."""

from collections.abc import Iterator

from tasks.checks.pinning import Pinned
from tasks.convert import convert, convert_on_hosts, left_to_hosts
from tasks.dispatch import lease
from tasks.dispatch.leases.usage import stored_cost
from tasks.generate import sample
from tasks.release.pruning import protected
from tasks.reporting.cost import Cost
from tpu_engine.data.chat.prompting import Prompter, as_trained
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.generation.synthetic.samples import read_samples, write_prompts
from tpu_engine.models.families import context_limit
from tpu_engine.models.spec.config import image_reader, read_config
from tpu_engine.protocol.stages.generate import SampleJob
from tpu_engine.serving.answer_file import AnswerSettings, Prompts
from tpu_engine.storage import store


class HostedAnswerer:
    def __init__(self, pinned: Pinned, settings: AnswerSettings, output: str, batch_size: int | None) -> None:
        self.pinned = pinned
        self.settings = settings
        self.batch_size = batch_size
        self.folder = store.join(pinned.recipe.store, "generated", store.digest(store.real(output)))
        self.cost = Cost(chip_hours=0.0)

    def digest(self) -> str:
        return self.pinned.model.digest()

    def prompter(self, has_images: bool) -> Prompter:
        model = self.pinned.model
        context = context_limit(read_config(model.uri("config.json")))
        images = image_reader(model.side_folder(), ImageLimit.for_context(context))
        return Prompter(as_trained(load_tokenizer(model.side_folder(), self.pinned.recipe.data), images), context)

    def replies(self, prompts: Prompts) -> Iterator[list[Reply]]:
        recipe = self.pinned.recipe
        draws = self.settings.draws
        file = write_prompts(store.join(self.folder, "prompts.jsonl"), prompts())
        key = store.digest([self.digest(), self.settings.dtype, file.digest, draws.model_dump()])
        job = SampleJob(
            recipe=recipe,
            converted=self.pinned.converted(self.pinned.model),
            prompts=file,
            draws=draws,
            folder=store.join(self.folder, key),
            batch_size=self.batch_size,
        )
        if job.finished() is None:
            with protected(recipe.store, job.converted):
                convert(self.pinned, with_hosts=True)
                with lease(recipe, self.folder) as workers:
                    convert_on_hosts(left_to_hosts(self.pinned), workers)
                    sample(job, workers)
        self.cost = stored_cost(self.folder, recipe.compute.price)
        return read_samples(job.folder)

    def discard_work(self) -> None:
        store.remove(self.folder)
