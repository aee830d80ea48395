"""`podtune generate` answers a file of prompts. No flow runs here, so this process may hold the accelerator."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from flows.cli import terminal
from flows.cli.serve import Count
from tpu_engine.errors import BadInput, Stopped


def generate(
    model: str,
    /,
    *,
    input: str,
    output: str,
    max_new_tokens: Count = 256,
    temperature: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=100))] = 0.0,
    top_k: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lt=2**31))] = None,
    top_p: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] = 1.0,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**31))] = 0,
    batch_size: Count = 16,
    prompt_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    chat: bool | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    adapter: str | None = None,
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
) -> None:
    """Answer a file of prompts or conversations. The same command resumes.

    Args:
        model: As for `serve`.
        input: A file, folder, glob or Hub data set, as a recipe's data. A .txt file has a prompt on each line.
        output: A JSON Lines file, which gets each row with `generated` and `finish_reason` added, in order.
        temperature: 0 is greedy.
        prompt_column: The column of the prompts, if its name is not a usual one.
        split: The input's split, a slice or both: test, test[:100]. By default it is train, or the only one.
        config: A Hub data set's configuration, or a workbook's sheet.
        chat: Whether a string is a user's turn, or with --no-chat is continued as it is. By default, as in training.
        adapter: A PEFT adapter to merge into the model: a Hub id, a folder or a run.
        json: Print one JSON object on stdout, and everything else on stderr.
    """
    from flows.cli.progress import progress_display
    from tpu_engine.hardware import gpu_memory
    from tpu_engine.protocol.events import Event, ProgressEvent
    from tpu_engine.storage import store
    from tpu_engine.storage.disk import naming_full_disk

    with terminal.reporting(json) as report:
        path = _output_path(output)
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(store.cache_dir("compiled")))
        gpu_memory.raise_limits()

        from tpu_engine.serving.answer_file import AnswerSettings, answer_file

        settings = AnswerSettings(
            model=store.absolute(model) if store.exists(model) else model,
            adapter=store.absolute(adapter) if adapter and store.exists(adapter) else adapter,
            dtype=dtype,
            prompt_column=prompt_column,
            chat=chat,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            split=split,
            config=config,
        )
        display = progress_display(terminal.console(sys.stderr))

        def show(event: Event) -> None:
            if isinstance(event, ProgressEvent):
                display.show_work(event)

        try:
            with naming_full_disk(str(path)):
                counts = answer_file(input, path, settings, batch_size, show)
        except BadInput as error:
            raise BadInput(_with_option_names(str(error))) from None
        except KeyboardInterrupt:
            raise Stopped("Stopped. The same command resumes.") from None
        finally:
            display.close()
        message = f"{path} has all {counts.rows:,} answers."
        report({"status": "completed", "output": str(path), **counts._asdict(), "message": message})


def _with_option_names(message: str) -> str:
    """Rewrite a data reader's message, which names a source's keys as a recipe does, with this command's options."""
    return message.replace("--input.", "--").replace("`split: ", "`--split ")


def _output_path(output: str) -> Path:
    path = Path(output).expanduser().absolute()
    if "://" in output or path.is_dir():
        raise BadInput(f"--output is a file on this machine, not {output}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"--output: {path.parent} is missing, or you may not write {path.name} there")
    return path
