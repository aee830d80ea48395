"""The `generate` flow answers a file of prompts on a recipe's hosts."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from flows.pipeline import Overrides, pipeline
from tasks.checks.host_libraries import check_libraries
from tasks.checks.host_secrets import check_secrets
from tasks.checks.store_access import check_writable
from tasks.dispatch import check_target
from tasks.pin import pin
from tasks.reporting.labels import label_flow_run
from tasks.synthetic.checks import check_answerer
from tasks.synthetic.hosted_answerer import HostedAnswerer
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.recipe.generate import MOST_SAMPLES
from tpu_engine.recipe.reader import make_recipe
from tpu_engine.serving.answer_file import AnswerSettings, answer_file, as_named, usual_temperature
from tpu_engine.storage import store

Count = Annotated[int, Field(ge=1, lt=2**31)]
_OPTION = re.compile(r"--(input|output|samples|split|config|prompt-column)\b(?:\.(\w+))?")


@pipeline("generate")
def generate(
    model: str,
    input: str,
    output: str,
    recipe: str | None = None,
    overrides: Overrides = None,
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1,
    max_new_tokens: Count = 256,
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None,
    top_k: Count | None = None,
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0,
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0,
    batch_size: Count | None = None,
    prompt_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    chat: bool | None = None,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    adapter: str | None = None,
) -> dict[str, Any]:
    """Answer a file of prompts or conversations. Running it again resumes.

    Args:
        model: A Hub id, a model's folder, a run, or STORE/runs/NAME.
        input: A file, folder, glob or Hub data set, as a recipe's data.
        output: A JSON Lines file, here or on gs://. It gets each row with `generated` and `finish_reason` added.
        recipe: The recipe whose `compute` and `store` are used. Without one, this machine does the work.
        overrides: Keys of those two to change, such as {"compute.tpu.type": "v5e-8"}.
        samples: Answers for each row.
        temperature: 0 is greedy. Left out, it is 0 for one sample and 1 for more.
        batch_size: Answers that are written at once. Left out, the devices decide.
        prompt_column: The column of the prompts, if its name is not a usual one.
        chat: Whether a string is a user's turn, or is continued as it is. Left out, as in training.
        adapter: A PEFT adapter to merge into the model.
    """
    settings = AnswerSettings(
        model=as_named(model),
        adapter=adapter and as_named(adapter),
        dtype=dtype,
        prompt_column=prompt_column,
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=usual_temperature(samples) if temperature is None else temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        split=split,
        config=config,
        samples=samples,
    )
    output = store.absolute(output)
    label_flow_run(output.rpartition("/")[2], [])
    pinned = pin(_recipe_for(settings, recipe, overrides or {}))
    check_target(pinned.recipe)
    check_answerer("model", pinned)
    check_libraries(pinned, [])
    check_secrets(pinned)
    check_writable(pinned.recipe.store)
    answerer = HostedAnswerer(pinned, settings, output, batch_size)
    try:
        counts = answer_file(input, output, settings, answerer)
    except BadInput as error:
        raise BadInput(_OPTION.sub(_as_parameter, str(error))) from None
    message = f"{output} has all {counts.rows:,} answers."
    return {"status": "completed", "output": output, **counts._asdict(), "message": message, **answerer.cost}


def _recipe_for(settings: AnswerSettings, recipe: str | None, overrides: dict[str, Any]) -> Recipe:
    """Make a recipe of the model to ask, and of the hosts and the store that the given one has."""
    if unused := [key for key in overrides if key.partition(".")[0] not in ("compute", "store")]:
        raise BadInput(f"the override of {unused[0]} would change nothing: only compute and store are used here")
    model = {"source": settings.model, "adapter": settings.adapter, "dtype": settings.dtype}
    if recipe is None:
        return make_recipe({"model": model}, overrides, "generate")
    places = load_recipe(recipe, overrides | {"model.source": settings.model})
    return make_recipe({"model": model}, {}, "generate").model_copy(
        update={"store": places.store, "compute": places.compute}
    )


def _as_parameter(option: re.Match[str]) -> str:
    return f"the `{(option[2] or option[1]).replace('-', '_')}` parameter"
