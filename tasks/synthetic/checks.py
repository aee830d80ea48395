"""A generation that could not work, or could not make a row, is refused here before anything is paid for."""

from collections.abc import Iterator

from tasks.checks.grading import check_numbers, written_arguments
from tasks.checks.pinning import Pinned
from tasks.checks.user_trial import try_filters
from tasks.synthetic.generation import Generation
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import BadInput
from tpu_engine.generation.graders.functions import ARGUMENTS, NEED_REFERENCES, REFERENCE_REMEDY
from tpu_engine.generation.synthetic.rows import Question
from tpu_engine.methods.grader_arguments import check_columns
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.frozen_formats import device_bytes
from tpu_engine.models.spec.mesh_sizes import mesh_sizes
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.recipe.user_code import is_users
from tpu_engine.storage.json_lines import read_lines


def check_generation(generation: Generation) -> list[str]:
    """Check a generation that is still to do, and return any warnings."""
    recipe = generation.recipe
    settings = generation.settings
    has_contrast = settings.keep and generation.draws.samples > 1 and settings.temperature > 0
    if method_of(recipe).example_type.learns_from_pairs and not has_contrast:
        raise BadInput(
            f"{generation.key}: {recipe.method} learns from each prompt's best and worst answer, so it needs graders "
            "in keep, two samples or more, and a temperature above 0"
        )
    if generation.answerer:
        check_answerer(generation.key, generation.answerer)
    for name in settings.keep:
        _check_grader(generation, name)
    own = list(filter(is_users, settings.keep))
    return try_filters(recipe, own, generation.questions_file, runs_here=generation.grades_here) if own else []


def check_answerer(key: str, answerer: Pinned) -> None:
    """Refuse a model that writes no text, or whose weights alone are too much for the recipe's slice."""
    recipe = answerer.recipe
    arch = architecture(read_config(answerer.model.uri("config.json")))
    answerer.model.weight_files()
    if arch.scores:
        raise BadInput(f"{key}: {recipe.model.source} is a reward model, which writes no text")
    tpu = recipe.compute.tpu
    if not (tpu and tpu.type and recipe.compute.wanted_platform() == "tpu"):
        return
    try:
        named = SliceType.named(tpu.type)
    except BadInput:  # Its hosts find out before they load any weights.
        return
    mesh_sizes(recipe, arch, named.devices)
    needed = device_bytes(arch, recipe.model.quantize or "plain", 4 if recipe.model.dtype == "float32" else 2) / 2**30
    room = named.devices * named.chip.usable_gib
    if needed > room:
        raise BadInput(f"{key}: {recipe.model.source} takes {needed:,.0f} GiB, and {tpu.type} has {room:g}")


def _check_grader(generation: Generation, name: str) -> None:
    def questions() -> Iterator[Question]:
        return read_lines(generation.questions_file)

    def notes() -> Iterator[PromptNote]:
        return (question["note"] for question in questions())

    if name in NEED_REFERENCES and (first := next((q for q in questions() if not q["note"]["answer"]), None)):
        raise BadInput(
            f"{generation.key}.keep: {name} compares with a reference answer, and {first['file']}, line "
            f"{first['line']} has none; {REFERENCE_REMEDY}"
        )
    if name == "gsm8k":
        check_numbers(notes(), "train")
    if is_users(name):
        check_columns(name, written_arguments(name, generation.pinned.code), ARGUMENTS, notes(), "train")
