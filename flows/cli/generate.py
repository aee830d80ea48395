"""`podtune generate` answers a file of prompts. Without a recipe no flow runs, and this process holds the devices."""

import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

from flows.cli import recipes, terminal
from flows.cli.serve import Count
from tpu_engine.errors import BadInput, Stopped

if TYPE_CHECKING:
    from tpu_engine.serving.answer_file import AnswerSettings


def generate(
    model: str,
    /,
    *,
    input: str,
    output: str,
    samples: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 1,
    max_new_tokens: Count = 256,
    temperature: Annotated[float | None, Parameter(validator=validators.Number(gte=0, lte=100))] = None,
    top_k: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lt=2**31))] = None,
    top_p: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] = 1.0,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**31))] = 0,
    batch_size: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lt=2**31))] = None,
    prompt_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    chat: bool | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    adapter: str | None = None,
    recipe: str | None = None,
    set: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=False, show_default=False)] = (),
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
) -> None:
    """Answer a file of prompts or conversations. The same command resumes.

    Args:
        model: As for `serve`.
        input: A file, folder, glob or Hub data set, as a recipe's data. A .txt file has a prompt on each line.
        output: A JSON Lines file, here or on gs://. It gets each row with `generated` and `finish_reason` added.
        samples: Answers for each row. Each is a row of the output.
        temperature: 0 is greedy. By default it is 0 for one sample, and 1 for more.
        batch_size: Answers that are written at once: by default 16, and with --recipe what the devices have room for.
        prompt_column: The column of the prompts, if its name is not a usual one.
        split: The input's split, a slice or both: test, test[:100]. By default it is train, or the only one.
        config: A Hub data set's configuration, or a workbook's sheet.
        chat: Whether a string is a user's turn, or with --no-chat is continued as it is. By default, as in training.
        adapter: A PEFT adapter to merge into the model: a Hub id, a folder or a run.
        recipe: Do the work on this recipe's hosts, through its store.
        set: Override a key of its compute or its store, as in --set compute.tpu.type=v5e-8. May be repeated.
        json: Print one JSON object on stdout, and everything else on stderr.
    """
    from tpu_engine.serving.answer_file import AnswerSettings, as_named, usual_temperature

    with terminal.reporting(json) as report:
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
        if not (recipe or set):
            return report(_answer_here(input, output, settings, batch_size))
        if dtype == "float16":
            raise BadInput("--dtype: a recipe's hosts compute in float32 or bfloat16")
        places = {"input": input, "output": output, "recipe": recipe, "overrides": dict(map(recipes.override, set))}
        report(recipes.call_flow("generate:generate", [], "auto", **places, **asdict(settings), batch_size=batch_size))


def _answer_here(source: str, output: str, settings: "AnswerSettings", batch_size: int | None) -> dict[str, Any]:
    from flows.cli.progress import progress_display
    from tpu_engine.hardware import gpu_memory
    from tpu_engine.protocol.events import Event, ProgressEvent
    from tpu_engine.protocol.progress import reporting_progress
    from tpu_engine.serving.answer_file import answer_file
    from tpu_engine.storage import store
    from tpu_engine.storage.disk import naming_full_disk

    output = store.absolute(output)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(store.cache_dir("compiled")))
    gpu_memory.raise_limits()

    from tpu_engine.serving.local_answerer import LocalAnswerer

    display = progress_display(terminal.console(sys.stderr))

    def show(event: Event) -> None:
        if isinstance(event, ProgressEvent):
            display.show_work(event)

    try:
        with naming_full_disk(output), reporting_progress(show):
            counts = answer_file(source, output, settings, LocalAnswerer(settings, output, batch_size))
    except BadInput as error:
        raise BadInput(_with_option_names(str(error))) from None
    except KeyboardInterrupt:
        raise Stopped("Stopped. The same command resumes.") from None
    finally:
        display.close()
    message = f"{output} has all {counts.rows:,} answers."
    return {"status": "completed", "output": output, **counts._asdict(), "message": message}


def _with_option_names(message: str) -> str:
    """Rewrite a data reader's message, which names a source's keys as a recipe does, with this command's options."""
    return message.replace("--input.", "--").replace("`split: ", "`--split ")
