"""Pinning fixes everything that a recipe names to a content: models, templates and the user's code."""

from dataclasses import dataclass, field, replace
from typing import Any

from tasks.checks.images import check_images, has_images, reader_of
from tasks.checks.start_from import pin_start, require_start
from tasks.release.verdict import check_score_names
from tpu_engine.data.audit.records import Audit
from tpu_engine.data.chat.tokenizer import recipe_template
from tpu_engine.data.preparation import Prepared, prepare
from tpu_engine.data.sources.made import MadeRows
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of, training_choices
from tpu_engine.methods.user_imports import code_digests, filter_code, read_wheels, summarise_code, user_functions
from tpu_engine.models.spec.config import position_limit, read_config
from tpu_engine.protocol.job import Wheels
from tpu_engine.protocol.stages.convert import ConvertJob, SourceVersion
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import (
    Choice,
    DataSize,
    choose_answer_length,
    choose_chat_options,
    choose_packing,
    with_choices,
)
from tpu_engine.recipe.reader import make_recipe, with_values
from tpu_engine.recipe.schema import METHODS, Model
from tpu_engine.recipe.user_code import is_users
from tpu_engine.storage import exports, runs, store
from tpu_engine.storage.fingerprints import fingerprint
from tpu_engine.storage.kept_checkpoints import KeptCheckpoint
from tpu_engine.storage.model_files import PinnedModel, blaming
from tpu_engine.storage.task_folders import send_task_folder
from tpu_engine.storage.user_modules import read_code
from tpu_engine.weights.convert.model_source import ResolvedSource, pin_source, resolve_source


@dataclass(frozen=True)
class Pinned:
    recipe: Recipe
    model: PinnedModel
    others: dict[str, PinnedModel]  # These are the method's other models, by source.
    start: KeptCheckpoint | None = None
    wheels: Wheels = field(default_factory=dict)
    teachers: dict[int, ResolvedSource] = field(default_factory=dict)  # These answer for the sources of these numbers.
    made: dict[int, MadeRows] = field(default_factory=dict)  # These are the rows of the sources with `generate`.

    @property
    def has_drafts(self) -> bool:
        """Tell whether some of the rows are still to be generated."""
        return any(rows.figures is None for rows in self.made.values())

    @property
    def code(self) -> dict[str, str]:
        return self.recipe.code

    def converted(self, model: PinnedModel) -> str:
        return runs.converted_dir(self.recipe, model.digest())

    def models(self) -> list[PinnedModel]:
        """List the pinned models, with the recipe's own first."""
        return [self.model, *self.others.values()]

    def conversions(self) -> list[ConvertJob]:
        """Make a convert job for each of `models`."""
        jobs = [self._conversion(self.recipe, self.model)]
        for other in self.others.values():
            named = _as_named(other)
            recipe = self.recipe.model_copy(update={"model": Model(source=named.source, revision=named.revision)})
            jobs.append(self._conversion(recipe, other))
        return jobs

    def _conversion(self, recipe: Recipe, model: PinnedModel) -> ConvertJob:
        source = SourceVersion(digest=model.digest(), stamp=model.whole_stamp())
        return ConvertJob(recipe=recipe, converted=self.converted(model), source=source)

    def prepare(self) -> Prepared:
        """Prepare the recipe's data for its method and its model."""
        limit = position_limit(self.model.uri("config.json"))
        images = reader_of(self.recipe, self.model)
        return prepare(self.recipe, self.model, method_of(self.recipe).example_type, limit, self.made, images)

    def choices(self, audit: Audit) -> list[Choice]:
        """Choose the keys that the recipe leaves to `auto`, for data with this audit."""
        config = read_config(self.model.uri("config.json"))
        train = audit["train"]
        for_evaluation = self._evaluation_choices(audit)
        if train is None:
            return training_choices(self.recipe, config, None) + for_evaluation
        choices = training_choices(self.recipe, config, DataSize(train["examples"], train["packed_rows"]))
        if not method_of(self.recipe).example_type.prompts_only:
            choices += choose_packing(self.recipe, train.get("narrowed_to"))
        choices += choose_chat_options(self.recipe, audit.get("thinking_switch"))
        return choices + method_of(self.recipe).data_choices(self.recipe, train) + for_evaluation

    def _evaluation_choices(self, audit: Audit) -> list[Choice]:
        scored = audit["eval"]
        answers = method_of(self.recipe).example_type.answers
        if scored is None:
            return []
        return choose_answer_length(
            self.recipe, scored["supervised_tokens"] / scored["examples"] / answers if answers else None
        )

    def job(self, data: Prepared, choices: list[Choice] | None = None) -> TrainJob:
        """Make the run's train job, from which its other jobs are made. Pass the `choices` if they are known."""
        recipe = with_choices(self.recipe, self.choices(data.audit) if choices is None else choices)
        return replace(self, recipe=_with_summary(recipe, self.wheels))._job(data)

    def _job(self, data: Prepared) -> TrainJob:
        check_score_names(self.recipe, data.audit["eval"])
        settings = self.recipe.evaluate
        others = method_of(self.recipe).other_models(self.recipe)
        named = {f"{other.source_key}: {other.source}": self.others[other.source] for other in others}
        check_images(self.recipe, self.model, named, data.audit)
        if settings.answers_rows and (held_out := data.audit["eval"]) and held_out.get("desirable") == 0:
            raise BadInput(f"{settings.answering_key} needs good answers, and every evaluation row is labelled false")
        run_dir = store.join(self.recipe.store, "runs", self.recipe.name, self._fingerprint(data))
        if self.start and data.train:
            require_start(self.start, run_dir)
        return TrainJob(
            recipe=self.recipe,
            converted=self.converted(self.model),
            run_dir=run_dir if data.train else "",
            train_data=data.train,
            eval_data=data.eval,
            others={source: self.converted(model) for source, model in self.others.items()},
            wheels=self.wheels,
            task_files=_task_files(self.recipe),
            task_archive=send_task_folder(self.recipe),
            has_images=has_images(data.audit),
        )

    def _fingerprint(self, data: Prepared) -> str:
        contents = {source: model.digest() for source, model in self.others.items()}
        contents |= code_digests(self.recipe, self.code, self.wheels)
        if self.start:
            contents[self.start.uri] = self.start.digest()
        if self.recipe.evaluate.selects and data.eval:
            contents["data.eval"] = data.eval_digest
        method = method_of(self.recipe)
        more = method.also_fingerprinted(self.recipe)
        return fingerprint(self.recipe, self.model.digest(), data.train_digest, contents, more, method.section)


def pin_recipe(recipe: Recipe) -> Pinned:
    method = method_of(recipe)
    settings, model = resolve_source(recipe.model.model_copy(update={"source": exports.model_of(recipe.model.source)}))
    changes: dict[str, Any] = {
        "model": settings.model_dump(),
        "data.chat_template": recipe_template(recipe.data),  # The hosts do not have the file.
    }
    code = _read_code(recipe)
    wheels = read_wheels(recipe, code)
    start = pin_start(_with_summary(recipe.with_code(code), wheels), model)
    if start:
        changes["train.start_from"] = start.uri
    if is_users(recipe.method):  # It cannot then read a section that is not in the fingerprint.
        changes |= {name: {} for name in METHODS if name in Recipe.model_fields and name != method.section}
    others = {}
    for other in method.other_models(recipe):
        with blaming(other.source_key, other.revision_key):
            pinned = pin_source(Model(source=exports.model_of(other.source), revision=other.revision))
        named = _as_named(pinned)
        others[named.source] = pinned
        changes |= {other.source_key: named.source, other.revision_key: named.revision}
    teachers = {}
    for number, generate in recipe.data.generations.items():
        if generate.model and not generate.url:
            key = f"data.train.{number}.generate"
            with blaming(f"{key}.model", f"{key}.revision"):
                teachers[number] = resolve_source(
                    Model(source=exports.model_of(generate.model), revision=generate.revision)
                )
            named = _as_named(teachers[number].model)
            changes |= {f"{key}.model": named.source, f"{key}.revision": named.revision}
    pinned_recipe = make_recipe(with_values(recipe.model_dump(), changes), {}, recipe.name)
    return Pinned(pinned_recipe.with_code(code), model, others, start, wheels, teachers)


def _read_code(recipe: Recipe) -> dict[str, str]:
    """Read all the user's files that the recipe names. An error in its method or optimizer names that key."""
    for key, name in recipe.training_code().items():
        try:
            read_code([name])
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
    return read_code(user_functions(recipe) + filter_code(recipe))


def _with_summary(recipe: Recipe, wheels: Wheels) -> Recipe:
    return recipe.with_code_summary(summarise_code(recipe, wheels)) if recipe.training_code() else recipe


def _as_named(other: PinnedModel) -> PinnedModel:
    """Return the files that the recipe names. If they are an adapter's, those name the base."""
    return other.adapter.files if other.adapter else other


def _task_files(recipe: Recipe) -> str | None:
    """Return a digest of the harness's task folder, if this machine can see it."""
    folder = recipe.evaluate.task_folder
    if folder is None:
        return None
    names = [name for name in store.files(folder) if "__pycache__" not in name]
    return store.digest({name: store.file_digest(store.join(folder, name)) for name in names}) if names else None
