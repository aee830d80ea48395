"""`podtune serve` serves a model over HTTP. No flow runs here, so this process may hold the accelerator."""

import importlib.util
import os
import socket
import sys
from dataclasses import replace
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from tpu_engine.errors import BadInput

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def serve(
    model: str,
    /,
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    host: str = "127.0.0.1",
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    slots: Count = 16,
    queue: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 64,
    max_length: Count = 8192,
    adapter: str | None = None,
) -> None:
    """Serve a model with OpenAI's API and a chat page. If PODTUNE_API_KEY is set, both ask for it.

    Args:
        model: A Hub id, a model's folder, a run's folder, RUN/checkpoints/N, or STORE/runs/NAME for that name's
            champion or else its newest good run.
        slots: Answers that are written at once.
        queue: Further answers that may wait.
        max_length: The most tokens of a prompt and its answer, if the model allows so many.
        adapter: A PEFT adapter to merge into the model: a Hub id, a folder or a run.
    """
    if not importlib.util.find_spec("uvicorn"):
        raise BadInput("serving needs FastAPI and Uvicorn: install podtune with its serve extra")
    try:  # A port that is taken is reported before the weights load.
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BadInput(f"cannot listen on {host} port {port}: {error.strerror}") from None
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    import uvicorn

    from tpu_engine.hardware import gpu_memory
    from tpu_engine.storage import store

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(store.cache_dir("compiled")))
    gpu_memory.raise_limits()

    from tpu_engine.generation import batcher
    from tpu_engine.inference import load
    from tpu_engine.serving import api, chat_page, guard

    loaded = load(model, dtype=dtype, adapter=adapter)
    name = model if not store.exists(model) else "/".join(store.absolute(model).split("/")[-2:])
    loaded = replace(loaded, context=min(loaded.context, max_length))
    app = api.make_api(loaded, batcher.Batcher(loaded.decoding, loaded.context, slots, queue), name)
    chat_page.mount_page(app, loaded, name)
    print(f"Serving {name} at http://{host}:{listener.getsockname()[1]}", file=sys.stderr)
    guarded = guard.Guard(app, os.environ.get("PODTUNE_API_KEY"), takes_images=loaded.chat.images is not None)
    uvicorn.Server(uvicorn.Config(guarded, log_level="warning", timeout_graceful_shutdown=3)).run([listener])
