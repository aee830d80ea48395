"""A recipe with everything that it names fixed to a content: models, templates and the user's code."""

from dataclasses import dataclass
from typing import Any

from tasks.release.verdict import check_names
from tpu_engine.data.preparation import Prepared
from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import recipe_template
from tpu_engine.errors import BadInput
from tpu_engine.methods import graders
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.schema import Model
from tpu_engine.storage import exports, runs, store
from tpu_engine.storage.model_files import PinnedModel, pin_model
from tpu_engine.weights.model_source import pin_source


@dataclass(frozen=True)
class Pinned:
    recipe: Recipe
    model: PinnedModel
    others: dict[str, PinnedModel]  # The reference and the reward models, by source.
    code: dict[str, str]

    def converted(self, model: PinnedModel) -> str:
        return runs.converted_dir(self.recipe, model.digest())

    def conversions(self) -> list[Job]:
        """The recipe's own model comes first."""
        jobs = [Job(stage="convert", recipe=self.recipe, converted=self.converted(self.model))]
        for other in self.others.values():
            recipe = self.recipe.model_copy(update={"model": Model(source=other.source, revision=other.revision)})
            jobs.append(Job(stage="convert", recipe=recipe, converted=self.converted(other)))
        return jobs

    def job(self, data: Prepared) -> Job:
        """The run's train job; its other jobs differ in their stage alone."""
        contents = {source: model.digest() for source, model in self.others.items()}
        contents |= {path: store.digest(source) for path, source in self.code.items()}
        check_names(self.recipe, has_rows=bool(data.eval))
        if self.recipe.evaluate.metrics and data.eval and "patches" in (rows := Rows(data.eval)).take([-1], rows.width):
            raise BadInput("evaluate.metrics: the sampler takes no images, and the evaluation rows have them")
        if self.recipe.evaluate.selects and data.eval:
            contents["data.eval"] = Rows(data.eval).digest
        fingerprint = runs.fingerprint(self.recipe, self.model.digest(), data.train_digest, contents)
        return Job(
            stage="train",
            recipe=self.recipe,
            converted=self.converted(self.model),
            run_dir=store.join(self.recipe.store, "runs", self.recipe.name, fingerprint) if data.train else "",
            train_data=data.train,
            eval_data=data.eval,
            others={source: self.converted(model) for source, model in self.others.items()},
            code=self.code,
            task_files=_task_files(self.recipe),
        )


def _task_files(recipe: Recipe) -> str | None:
    """A digest of the harness's task folder, if this machine can see it."""
    folder = recipe.evaluate.task_folder
    if folder is None:
        return None
    names = [name for name in store.files(folder) if "__pycache__" not in name]
    return store.digest({name: store.file_digest(store.join(folder, name)) for name in names}) if names else None


def pin_recipe(recipe: Recipe) -> Pinned:
    values, others = recipe.model_dump(), {}
    functions = [metric for metric in recipe.evaluate.metrics if ":" in metric]

    def pin(section: dict[str, Any], source: str, revision: str, key: str) -> PinnedModel:
        try:
            place = {"source": exports.model_of(section[source]), "revision": section[revision]}
            model = pin_source(recipe.model.model_copy(update=place)) if key == "model.source" else pin_model(**place)
        except BadInput as error:
            raise BadInput(str(error).replace("model.source", key)) from None
        section.update({source: model.source, revision: model.revision})
        return model

    model = pin(values["model"], "source", "revision", "model.source")
    if recipe.method == "dpo" and recipe.dpo.reference:
        reference = pin(values["dpo"], "reference", "reference_revision", "dpo.reference")
        others[reference.source] = reference
    for number, reward in enumerate(values["grpo"]["rewards"] if recipe.method == "grpo" else ()):
        if reward["model"]:
            judge = pin(reward, "model", "revision", f"grpo.rewards.{number}.model")
            others[judge.source] = judge
        functions += filter(None, [reward["function"]])
    values["data"]["chat_template"] = recipe_template(recipe.data)  # The hosts do not have the file.
    return Pinned(Recipe.model_validate(values), model, others, graders.read_code(functions))
