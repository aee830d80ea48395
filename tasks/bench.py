"""The bench stage times the recipe's training step on its own workers."""

from tasks.checks.pinning import Pinned
from tasks.dispatch import lease
from tasks.plan import plan_request
from tasks.reporting.artifacts import show_markdown
from tasks.stage import Relay, stage
from tpu_engine.planning.on_devices.timings import BenchResult, bench_report
from tpu_engine.protocol.stages.plan import BenchJob


@stage(retry_delays=(2,))
def bench(pinned: Pinned, train_data: str) -> BenchResult:
    job = BenchJob(recipe=pinned.recipe, train_data=train_data, plan=plan_request(pinned, "", train_data))
    with lease(pinned.recipe, "") as workers:
        result = BenchResult.model_validate(workers.run(job, Relay()))
    show_markdown(bench_report(result), key="bench")
    return result
