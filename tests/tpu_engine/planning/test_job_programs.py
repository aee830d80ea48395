"""Which programs each job has, and in which shapes. Nothing is compiled here."""

from tests import tiny
from tests.engine import Engine
from tpu_engine.planning.programs.job import programs_of
from tpu_engine.protocol.stages.evaluate import EvaluateJob


def names(job, model):
    return [(program.name, program.rows.examples) for program in programs_of(job, model.config)]


def test_training_that_scores_as_it_goes_has_the_programs_of_the_held_out_rows_too(tmp_path):
    engine = Engine(tiny.write_alignment(tmp_path, "dpo", evaluate={"every": 2}))
    scoring = [("evaluate", 13), ("reference", 13)]
    assert names(engine.job("train"), engine.model()) == [("train", 26), ("reference", 26), *scoring]
    assert names(engine.job("evaluate"), engine.model()) == scoring
    assert names(engine.job("export"), engine.model()) == [("export", 13), ("reference", 13)]


def test_the_kernels_are_those_of_the_teacher_and_the_champion_too_and_the_exports_are_in_float32(tmp_path):
    engine = Engine(tiny.write_alignment(tmp_path, "distill", model={"dtype": "bfloat16"}))
    model = engine.model()

    def setups(job):
        (program,) = programs_of(job, model.config)
        return [(each.setup.arch.hidden, each.setup.dtype) for each in program.models(model)]

    assert setups(engine.job("train")) == [(32, "bfloat16"), (64, "bfloat16")]
    assert setups(EvaluateJob.of(engine.train_job, champion=engine.converted))[2:] == [(32, "bfloat16")]
    assert setups(engine.job("export")) == [(32, "float32")]


def test_answers_are_as_long_as_their_prompts_and_not_as_the_packed_rows(tmp_path):
    settings = {"metrics": ["chrf"], "prompts": ["1 red"], "max_generated": 5}
    engine = Engine(tiny.write_project(tmp_path, data={"packing": True}, evaluate=settings))
    (program,) = programs_of(engine.job("evaluate"), engine.model().config)
    own, held_out = program.answer_shapes
    assert own == (1, 24) and held_out[0] == 5 and held_out[1] < 32 < program.rows.width


def test_an_evaluation_of_tasks_alone_has_no_program_for_rows(tmp_path):
    engine = Engine(tiny.write_project(tmp_path, data={"eval": []}))
    settings = engine.recipe.evaluate.model_copy(update={"tasks": ["piqa"]})
    job = EvaluateJob.of(engine.train_job, recipe=engine.recipe.model_copy(update={"evaluate": settings}))
    (program,) = programs_of(job, engine.model().config)
    (part,) = program.parts(engine.model())
    assert "@jit_likelihoods" in part.lowered.as_text()
