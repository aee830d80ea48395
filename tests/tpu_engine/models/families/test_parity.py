"""Every family against transformers and PEFT, on the way in and on the way out."""

import functools

import jax
import numpy as np
import pytest

from tests.engine import Engine, tensors
from tests.marks import extra, extra_for
from tests.tpu_engine.models import cases
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config, with_defaults
from tpu_engine.recipe import load_recipe
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.convert.hf_checkpoint import open_with_format
from tpu_engine.weights.export import tensor_files
from tpu_engine.weights.export.side_files import write_side_files
from tpu_engine.weights.peft.merge import merge
from tpu_engine.weights.peft.write import write_adapter
from tpu_engine.weights.sharded_model import ShardedModel

pytestmark = pytest.mark.full
close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
IDS = cases.example(60).tolist()


@pytest.mark.parametrize("name", [name for name in cases.CASES if name not in cases.PRESETS])
def test_logits_in_and_out(name, tmp_path, reference):
    recipe = load_recipe(cases.write_project(tmp_path, cases.CASES[name], reference))
    source, out = str(tmp_path / "model"), str(tmp_path / "out")
    setup, weights = cases.read_model(source)
    close(cases.logits(setup, weights, IDS), reference("families.logits", folder=source, ids=IDS))
    assert architecture(with_defaults(cases.CASES[name], "transformers 4")) == setup.arch

    rng = np.random.default_rng(0)
    weights = {key: x + 0.05 * rng.standard_normal(x.shape, np.float32) for key, x in weights.items()}
    model = ShardedModel.on(setup.mesh, recipe, read_config(f"{source}/config.json"))
    write_side_files(model, source, out, "float32")
    held = tensor_files.DeviceWeights(weights, setup.mesh)
    tensor_files.write_model(model, held, open_with_format(pin_model(source), model.config).source_format, out)
    close(cases.logits(setup, weights, IDS), reference("families.logits", folder=out, ids=IDS))
    if not setup.arch.encoder:  # transformers saves a T5's head only if it differs from the embedding.
        assert tensors(out).keys() == tensors(source).keys()


WITH_PARTS_OF_THEIR_OWN = (
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "gemma4", "gemma4_text", "gpt_oss", "ministral3", "phi3"),
    *("olmo3", "smollm3", "nemotron_h", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "muse_glimmer"),
)
SHARING_THEIR_PARTS = ("qwen3_5", "qwen4", "gemma4_text", "glm4_moe_lite")


@pytest.mark.parametrize("name", extra_for(SHARING_THEIR_PARTS, WITH_PARTS_OF_THEIR_OWN))
def test_every_gradient_and_greedy_output(name, tmp_path, reference):
    source, out = str(tmp_path / "model"), str(tmp_path / "gradients")
    ids = np.random.default_rng(0).integers(3, 250, 150)  # This is more than a chunk of any recurrent layer.
    reference("families.write", folder=source, config=cases.CASES[name])
    greedy = reference("families.write_gradients", folder=source, ids=ids.tolist(), out=out)
    setup, weights = cases.read_model(source)

    def loss(weights):
        log_probs = jax.nn.log_softmax(cases.traced_logits(setup, weights, ids))
        return -log_probs[np.arange(len(ids) - 1), ids[1:]].mean()

    found, expected = jax.jit(jax.grad(loss))(weights), cases.read_model(out)[1]
    for key, gradient in expected.items():
        close(found[key], gradient, atol=1e-3 * np.abs(gradient).max(), err_msg=key)
    assert generate(setup, weights, [ids.tolist()], Sampling(8))[0].ids == greedy


NAMED_AS_THEIR_RELATIVES = ("qwen4_text", "qwen4_moe_text", "qwen3_5_moe_text")
PRETRAINED_FAMILIES = [name for name in cases.FAMILIES if name not in cases.PRESETS]


@pytest.mark.parametrize("name", extra_for(NAMED_AS_THEIR_RELATIVES, PRETRAINED_FAMILIES))
def test_adapters_load_in_peft(name, tmp_path, reference):
    """The decoders as reward models, so that each family's score head is compared too."""
    scores, source, adapter = name in cases.CLASSIFIERS, str(tmp_path / "model"), str(tmp_path / "adapter")
    recipe = load_recipe(cases.write_project(tmp_path, cases.CASES[name]), {"model.lora": {"rank": 2, "alpha": 3}})
    reference("families.write", folder=source, config=cases.CASES[name], scores=scores)
    (setup, weights), rng = cases.read_model(source), np.random.default_rng(0)
    model = ShardedModel.on(setup.mesh, recipe, read_config(f"{source}/config.json"))
    weights |= {key: 0.1 * rng.standard_normal(spec.shape, np.float32) for key, spec in model.added_specs().items()}
    write_adapter(model, weights, str(tmp_path), adapter)
    found = cases.logits(model.setup, weights, IDS)
    expected = reference("families.logits", folder=source, ids=IDS, adapter=adapter, scores=scores)
    close(found[-1] if scores else found, expected)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("mixtral", ["experts"]),
        *((name, ["all-linear", "experts"]) for name in ("qwen3_5_moe", "gemma4_text", "gpt_oss")),
        *((name, ["all-linear", "experts", "router"]) for name in ("nemotron_h latent biased", "deepseek_v3")),
    ],
)
def test_adapted_experts_load_in_peft_and_merge(name, targets, tmp_path, reference):
    source, adapter = str(tmp_path / "model"), str(tmp_path / "adapter")
    lora = {"rank": 2, "alpha": 3, "targets": targets}
    recipe = load_recipe(cases.write_project(tmp_path, cases.CASES[name], reference), {"model.lora": lora})
    (setup, weights), rng = cases.read_model(source), np.random.default_rng(0)
    model = ShardedModel.on(cases.mesh(fsdp=2, tp=2), recipe, read_config(f"{source}/config.json"))
    weights |= {key: 0.1 * rng.standard_normal(spec.shape, np.float32) for key, spec in model.added_specs().items()}
    write_adapter(model, weights, str(tmp_path), adapter)
    expected = reference("families.logits", folder=source, ids=IDS, adapter=adapter)
    close(cases.logits(model.setup, weights, IDS), expected)
    close(cases.logits(setup, merge(jax.device_put(weights), 1.5, "float32"), IDS), expected)


NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "opt 350m": {"dropout": 0.0},
    "t5": {"dropout_rate": 0.0},
}


# The other families have no part that these lack.
@pytest.mark.parametrize(
    "name", ["gpt2", "falcon", "mixtral", "t5", "gemma4", *map(extra, ("gemma3_text", "gptj", "opt 350m"))]
)
def test_training_and_its_export(name, tmp_path, reference):
    """Packed, sharded and recomputed, against PyTorch on one example at a time."""
    sections = {"train": {"steps": 2, "batch_size": 32, "remat": "full"}, "compute": {"mesh": {"tp": 2}}}
    recipe = cases.write_project(tmp_path, cases.CASES[name], reference, **sections)
    engine = Engine(recipe, {"model.config": NO_DROPOUT.get(name, {})}, devices=4)
    engine.run("train")
    examples = [example for row in engine.examples() for example in row]
    expected = reference("families.first_step", folder=str(tmp_path / "model"), examples=examples)
    assert {key: engine.metrics(key)[0] for key in expected} == pytest.approx(expected, rel=1e-4)

    Engine(recipe, {"model.config": NO_DROPOUT.get(name, {}), "compute.mesh": {"tp": 1}}).run("export")
    setup, weights = cases.read_model(f"{engine.dir}/model")
    found = cases.logits(setup, weights, IDS)
    close(found, reference("families.logits", folder=f"{engine.dir}/model", ids=IDS))
    assert np.abs(found - cases.logits(setup, cases.read_model(tmp_path / "model")[1], IDS)).max() > 0.01
