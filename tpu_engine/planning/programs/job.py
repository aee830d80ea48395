"""A job on its hosts knows the rows, the prompts and the stop tokens that a plan must guess.

So its programs are lowered as they will run, and the compilation cache spares them a second compile.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from tpu_engine.data.rows import Rows
from tpu_engine.evaluation.generated import answer_shape, held_out_cases
from tpu_engine.evaluation.likelihoods import endings_at_once, likelihoods
from tpu_engine.evaluation.shown_answers import choose_questions, shown_length
from tpu_engine.generation.sequences import Sampling
from tpu_engine.methods.batches import coarse_width, pass_shape, row_width
from tpu_engine.methods.export_check import export_objective
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import Config
from tpu_engine.planning.programs.part import Part
from tpu_engine.planning.programs.run import TASK_TOKENS, Programs
from tpu_engine.planning.workload import ImageSizes, Workload
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.weights.export.write import in_float32
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of, manifest


@dataclass(frozen=True, eq=False)
class JobProgram:
    """This is one of `Workload.programs`, as a job runs it on some rows."""

    name: str
    job: RunJob
    work: Workload
    rows: Rows | None  # An evaluation may have only prompts or tasks.
    stop_ids: tuple[int, ...] = ()
    answer_shapes: tuple[tuple[int, int], ...] = ()  # Each list of prompts to answer has its `answer_shape` here.

    def parts(self, model: ShardedModel) -> list[Part]:
        program = self
        if self.name == "train":
            model = model.with_remat(self.work.rows, self.work.width)
        if self.name == "export":  # Its rows are padded for the kernel that trains, whichever the check then uses.
            program = self.with_width(row_width(self.work.prepared_width, model.setup))
        if not isinstance(self.job, TrainJob):
            model = model.unquantized()
        return _ExactPrograms(program, model).parts(self.name)

    def with_width(self, tokens: int) -> "JobProgram":
        return replace(self, work=replace(self.work, prepared_width=tokens))

    def models(self, model: ShardedModel) -> list[ShardedModel]:
        """List the models that the program runs, with the types and the kernels that it runs them in."""
        if self.name == "export":
            return [in_float32(model)]
        if self.name == "reference":
            return [model.alongside(self.work.reference or self.work.config)]
        own = model.for_rows(self.rows) if self.name == "train" and self.rows else model
        configs = list(self.work.other_configs)
        if isinstance(self.job, EvaluateJob) and self.job.champion:
            configs.append(manifest(self.job.champion)["config"])
        return [own, *map(model.alongside, configs)]


def programs_of(job: RunJob, config: Config) -> list[JobProgram]:
    """List the programs that a job runs, for a model of this config. The main one comes first."""
    held_out = Rows(job.eval_data) if job.eval_data else None
    if isinstance(job, EvaluateJob):
        return _scoring_programs(job, config, held_out, job.recipe.evaluate.prompts)
    assert job.train_data
    if isinstance(job, ExportJob):
        return _export_programs(job, config, held_out or Rows(job.train_data))

    rows = Rows(job.train_data)
    work = _workload(job, config, rows)
    stop_ids = chat_format_of(job.converted, job.recipe).stop_ids if "sample" in work.programs else ()
    names = [name for name in work.programs if name not in ("evaluate", "export")]
    programs = [JobProgram(name, job, work, rows, stop_ids) for name in names]
    if held_out and job.recipe.evaluate.every:
        programs += _scoring_programs(job, config, held_out, [])
    return programs


def shown_answers_parts(job: EvaluateJob, model: ShardedModel) -> list[Part]:
    """Lower the sampling of the answers for the report. There is no part if the job shows none."""
    rows = Rows(job.eval_data) if job.eval_data else None
    questions = choose_questions(job.recipe, rows) if rows else []
    if not questions:
        return []
    prompts, longest = answer_shape(job.recipe, [question.prompt for question in questions])
    stop_ids = chat_format_of(job.converted, job.recipe).stop_ids
    program = JobProgram("evaluate", job, _workload(job, model.config, rows), rows, stop_ids).with_width(longest)
    exact = _ExactPrograms(program, model.unquantized())
    return list(exact._sampler(Sampling(shown_length(job.recipe)), prompts, exact.resident))


def _export_programs(job: ExportJob, config: Config, rows: Rows) -> list[JobProgram]:
    """List the export's programs. If its check needs a reference's scores, it may be the first to ask for them."""
    work = _workload(job, config, rows)
    names = ["export", "reference"] if export_objective(job.recipe).trace_reference else ["export"]
    return [JobProgram(name, job, work, rows) for name in names]


def _scoring_programs(job: RunJob, config: Config, rows: Rows | None, prompts: list[str]) -> list[JobProgram]:
    recipe = job.recipe
    work = _workload(job, config, rows)
    scores = JobProgram("evaluate", job, work, rows)
    answers_rows = recipe.evaluate.answers_rows if isinstance(job, EvaluateJob) else recipe.evaluate.metrics
    if prompts or answers_rows or objective_for(recipe).sampling(recipe, ()):
        chat = chat_format_of(job.converted, recipe)
        shapes = [answer_shape(recipe, [chat.prompt_ids(prompt) for prompt in prompts])] if prompts else []
        if rows and answers_rows:
            held_out = [case.prompt for case in held_out_cases(recipe, chat, rows)]
            shapes += [answer_shape(recipe, held_out, samples) for samples in (1, recipe.evaluate.samples or 1)]
        scores = replace(scores, stop_ids=chat.stop_ids, answer_shapes=tuple(dict.fromkeys(shapes)))
    if rows and "reference" in work.programs and "sample" not in work.programs:
        return [scores, JobProgram("reference", job, work, rows)]
    return [scores]


def _workload(job: RunJob, config: Config, rows: Rows | None) -> Workload:
    """Describe a job's work on these rows. It leaves out the answers and the tasks, whose shapes it would guess."""
    recipe = job.recipe
    rows_alone = recipe.evaluate.model_copy(update={"metrics": [], "prompts": [], "tasks": [], "judge": None})
    others = method_of(recipe).other_models(recipe)
    if isinstance(job, ExportJob):  # It needs no teacher or reward model.
        others = [other for other in others if not other.stays_loaded]
    configs = {other.source: manifest(job.others[other.source])["config"] for other in others}
    resident = {other.source for other in others if other.stays_loaded}
    return Workload(
        recipe=recipe.model_copy(update={"evaluate": rows_alone}),
        config=config,
        rows=min(recipe.train.rows, len(rows)) if rows else 1,
        prepared_width=rows.width if rows else 1,
        other_configs=tuple(configs[source] for source in sorted(resident)),
        reference=next((configs[other.source] for other in others if not other.stays_loaded), None),
        images=ImageSizes.of(rows) if rows else None,
    )


class _ExactPrograms(Programs):
    def __init__(self, program: JobProgram, model: ShardedModel) -> None:
        super().__init__(program.work, model, program.rows)
        self.program = program

    def _sample(self) -> Iterator[Part]:
        """Lower a step's sampling, which takes as many prompts as all its passes have rows."""
        train = self.model.recipe.train
        prompts = train.passes * pass_shape(self.work.rows, 1, train, self.model.setup).rows
        yield from self._rollouts(prompts, self.resident + self.optimizer)

    def _evaluate(self) -> Iterator[Part]:
        settings = self.program.job.recipe.evaluate
        is_final = isinstance(self.program.job, EvaluateJob)
        other_bytes = self.resident + (0 if is_final else self.optimizer)
        if self.rows:
            yield from self._scores(other_bytes)
        for prompts, longest in self.program.answer_shapes:
            narrowed = _ExactPrograms(self.program.with_width(longest), self.model)
            yield from narrowed._sampler(Sampling(settings.answer_length), prompts, other_bytes)
        if is_final and settings.tasks:
            setup = self.model.setup
            shape = (endings_at_once(setup), coarse_width(min(TASK_TOKENS, self.model.context), setup))
            ids = self._replicated(shape, "int32")
            yield Part(likelihoods.trace(setup, self.weights, ids, ids, self._replicated(shape, "bool")), other_bytes)

    def _sampler(self, sampling: Sampling, prompts: int, other_bytes: int) -> Iterator[Part]:
        return super()._sampler(replace(sampling, stop_ids=self.program.stop_ids), prompts, other_bytes)

    def _replicated(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Describe an argument that comes from the host. The compiler places it, which makes another program."""
        return jax.ShapeDtypeStruct(shape, dtype)
