"""These measure a model that was trained on the lockers, as docs/agents.md shows.

python -m benchmarks.agents served URL      # the held-out tasks, through the openai client
python -m benchmarks.agents waiting MODEL   # 64 episodes, with calls that take no time and up to two seconds
"""

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openai
from transformers.utils import get_json_schema

from benchmarks.lockers import FOLDER
from deployments.environments.lockers import Lockers, names_the_thing
from tests.engine import Engine
from tpu_engine.data.rows import Rows
from tpu_engine.generation.episodes.toolbox import Toolbox
from tpu_engine.methods.objective import objective_for
from tpu_engine.recipe.reader import bundled

LONGEST_CALL = 2.0


def served(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def reward(task: dict[str, str]) -> float:
        lockers = Lockers()
        lockers.reset(**task)
        messages: list[Any] = [{"role": "user", "content": task["prompt"]}]
        options = {"model": "any", "tools": [get_json_schema(lockers.open_locker)], "temperature": 0, "max_tokens": 64}
        turn = client.chat.completions.create(messages=messages, **options).choices[0].message
        messages.append(turn)
        for call in turn.tool_calls or []:
            found = lockers.open_locker(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
        answer = client.chat.completions.create(messages=messages, **options).choices[0].message
        return names_the_thing([answer.content or ""], [lockers])[0]

    tasks = [json.loads(line) for line in (FOLDER / "lockers.eval.jsonl").read_text().splitlines()]
    with ThreadPoolExecutor(16) as pool:
        print(json.dumps({"tasks": len(tasks), "right": sum(pool.map(reward, tasks))}))


def slow_lockers(longest: float, waits: list[float]) -> type[Lockers]:
    class SlowLockers(Lockers):
        def open_locker(self, colour: str) -> str:
            seconds = random.uniform(0, longest)
            waits.append(seconds)
            time.sleep(seconds)
            return super().open_locker(colour)

    SlowLockers.open_locker.__doc__ = Lockers.open_locker.__doc__
    return SlowLockers


def waiting(source_model: str) -> None:
    """An episode has one call, so the slowest call is the slowest episode's wait. The first round compiles."""
    with tempfile.TemporaryDirectory() as store:
        settings = {"model.source": source_model, "store": store, "train.batch_size": 16}
        engine = Engine(bundled()["lockers-grpo"], settings)
        rows = Rows(engine.data.train)
        source = objective_for(engine.recipe).batch_source(engine.train_job, engine.model(), rows)
        weights = engine.start_weights()
        for longest in (0, 0, LONGEST_CALL):
            waits: list[float] = []
            loaded = {engine.recipe.grpo.environment: slow_lockers(longest, waits)}
            source.toolbox = Toolbox(engine.recipe.grpo, loaded, secrets=[])
            began = time.perf_counter()
            source.measure(source.load(np.arange(16), source.passes), weights)
            seconds = time.perf_counter() - began
            print(json.dumps({"calls": len(waits), "slowest_wait": max(waits), "seconds": seconds}), flush=True)


if __name__ == "__main__":
    {"served": served, "waiting": waiting}[sys.argv[1]](sys.argv[2])
