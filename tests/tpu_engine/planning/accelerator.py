"""Makes a job take the CPU for an accelerator, and gives that the faults of one. `patch` is a `MonkeyPatch`."""

import jax

from tpu_engine.planning.on_devices import kernel_check
from tpu_engine.worker.handlers import run_stages

# These follow the compilers' own words.
NO_HBM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 17.20G of 15.75G hbm."
NO_VMEM = (
    "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom: Ran out of memory in memory space vmem while allocating on "
    "stack for %{} = ... Scoped allocation with size 19.85M and limit 16.00M exceeded scoped vmem limit by 3.85M."
)


def take_the_cpu_for_one(patch):
    patch.setattr(run_stages, "platform", lambda _: "gpu")


def refuse(patch, errors):
    """`errors` has, for the name of a compiled function, what its first compiles raise."""
    real = jax.stages.Lowered.compile

    def compile(lowered):
        name = lowered.as_text().split()[1].removeprefix("@jit_")
        if errors.get(name):
            raise jax.errors.JaxRuntimeError(errors[name].pop(0))
        return real(lowered)

    patch.setattr(jax.stages.Lowered, "compile", compile)


def break_sdpa(patch):
    """It then sees every token of its row."""
    real = jax.nn.dot_product_attention
    patch.setattr(jax.nn, "dot_product_attention", lambda *arrays, mask, **options: real(*arrays, **options))
    forgetting_compiled(patch, "_attention_error", (0, 1))


def forgetting_compiled(patch, name, static):
    """A check's programs are kept by its arguments, which do not tell a broken kernel from a whole one."""
    function = getattr(kernel_check, name).__wrapped__
    patch.setattr(kernel_check, name, jax.jit(lambda *arguments: function(*arguments), static_argnums=static))
