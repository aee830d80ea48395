"""What follows each fault. Nothing is compiled here."""

from dataclasses import replace

import pytest

from tests.tpu_engine.models import cases
from tests.tpu_engine.planning.accelerator import NO_HBM, NO_VMEM
from tpu_engine.__main__ import report
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.models.kernels import splash
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.planning.on_devices.faults import compiler_fault, kernel_fault
from tpu_engine.planning.on_devices.step_down import step_down, with_train_keys
from tpu_engine.planning.on_devices.timings import KernelCheck
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel

WRONG = KernelCheck(name="splash", error=0.5, agrees=False)


def on_a_tpu(attention="auto", kernel="splash", **train):
    sections = {"model": {"source": "some/model", "attention": attention}, "train": {"batch_size": 12, **train}}
    recipe = Recipe.model_validate({"store": "/", **sections})
    model = ShardedModel.on(cases.mesh(fsdp=2), recipe, with_defaults(cases.FAMILIES["mixtral"], "a test"))
    return replace(model, setup=replace(model.setup, attention=kernel, grouped="megablox"))


def to_the_end(model, fault, program="train"):
    """The changes that the same fault leads to, the last model, and the error that ends them."""
    asked, changes = model.recipe, []
    model = with_train_keys(model, remat=asked.train.remat.replace("auto", "none"), accumulation=asked.train.passes)
    with pytest.raises(PodtuneError) as refusal:
        while len(changes) < 20:
            model, change, _ = step_down(model, asked, fault, program, 12)
            changes.append(change)
    return changes, model, refusal.value


def test_too_little_memory_takes_remat_then_passes_then_blocks():
    changes, _, error = to_the_end(on_a_tpu(kernel="cudnn"), compiler_fault("train", NO_HBM))
    passes = [f"accumulation {count}" for count in (2, 3, 6)]
    blocks = [f"attention blocks of {size}" for size in (512, 256, 128)]
    assert changes == ["remat dots", "remat full", *passes, *blocks]
    assert isinstance(error, BadInput) and "17.20G of 15.75G hbm. To make it fit, lower data.max_length" in str(error)


def test_remat_is_no_help_to_a_program_without_a_gradient():
    changes, _, _ = to_the_end(on_a_tpu(), compiler_fault("export", NO_HBM), "export")
    assert changes == ["accumulation 2", "accumulation 3", "accumulation 6"]


def test_what_the_recipe_fixes_stays_and_is_named_in_the_remedy():
    model = on_a_tpu("sdpa", "sdpa", remat="dots", accumulation=2)
    changes, _, error = to_the_end(model, compiler_fault("train", NO_HBM))
    assert changes == [] and "set train.remat and train.accumulation and model.attention to auto" in str(error)


def test_too_little_vmem_takes_smaller_blocks_and_then_the_plain_kernel_in_every_model():
    changes, model, error = to_the_end(on_a_tpu(), compiler_fault("train", NO_VMEM.format("splash_mha_fwd")))
    assert changes == ["attention blocks of 256", "attention blocks of 128", "blockwise attention"]
    other = model.alongside(model.config).setup
    assert other.attention == "blockwise" and splash.block_size(other, 8192, 128, 2) == 128
    assert "needs 19.85MiB of VMEM, and may have 16.00MiB" in str(error) and "scoped_vmem_limit_kib" in str(error)


@pytest.mark.parametrize(
    "fault",
    [
        compiler_fault("train", NO_VMEM.format("tgmm.1")),
        compiler_fault("train", "MosaicError: INTERNAL: Mosaic failed to compile TPU kernel at jit(gmm)/pallas_call"),
        kernel_fault(WRONG, "experts"),
    ],
)
def test_a_fault_of_the_experts_kernel_changes_that_alone(fault):
    changes, model, _ = to_the_end(on_a_tpu(), fault)
    assert changes == ["the experts' plain product"] and model.setup.attention == "splash"
    assert model.setup.grouped == model.alongside(model.config).setup.grouped == "tiled"


@pytest.mark.parametrize(
    ("check", "said"),
    [
        (WRONG, "off by 50% of the largest value"),
        (KernelCheck(name="splash", error=None, agrees=False), "not finite"),
        (KernelCheck(name="splash", error=None, agrees=False, failure="MosaicError: no layout"), "no layout"),
    ],
)
def test_a_named_kernel_that_fails_is_refused(check, said):
    changes, _, error = to_the_end(on_a_tpu("splash"), kernel_fault(check, "attention"))
    assert changes == [] and isinstance(error, BadInput)
    assert str(error).startswith("model.attention: splash cannot be used here") and said in str(error)


def test_a_named_kernel_may_still_take_smaller_blocks():
    check = KernelCheck(name="splash", error=None, agrees=False, failure=NO_VMEM.format("splash_mha_dkv"))
    changes, model, _ = to_the_end(on_a_tpu("splash"), kernel_fault(check, "attention"))
    assert changes == ["attention blocks of 256", "attention blocks of 128"] and model.setup.attention == "splash"


def test_an_error_of_another_kind_is_no_fault():
    assert compiler_fault("train", "UNAVAILABLE: the coordinator is gone") is None


def test_a_vmem_error_after_the_first_step_is_explained_too(capsys):
    assert report(RuntimeError(NO_VMEM.format("splash_mha_fwd"))) == 1
    said = capsys.readouterr().out
    assert "small fast memory" in said and "Raise train.accumulation" not in said
