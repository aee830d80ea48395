import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tpu_engine.errors import BadInput

LORA = {"lora": {"rank": 4}}


def test_a_teacher_is_needed_and_must_share_the_tokenizer(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "distill")
    with pytest.raises(BadInput, match=r"distill\.teacher: name the model"):
        Engine(recipe, {"distill.teacher": None})
    with pytest.raises(BadInput, match=r"distill\.teacher: .* with the vocabulary of model\.source"):
        Engine(recipe, {"model.add_tokens": ["<new>"]})


@pytest.mark.parametrize("more_tokens", [[], ["<a>", "<b>"]])
def test_a_model_has_nothing_to_learn_from_itself(tmp_path, more_tokens):
    """Nor from a copy that likes tokens of its own, whose ids are spare rows to the student."""
    recipe = tiny.write_alignment(tmp_path, "distill", 4)
    teacher = tiny.write_model(tmp_path / "teacher")
    tokenizer = Tokenizer.from_file(str(teacher / "tokenizer.json"))
    tokenizer.add_special_tokens(more_tokens)
    tokenizer.save(str(teacher / "tokenizer.json"))
    weights = load_file(teacher / "model.safetensors")
    weights["model.embed_tokens.weight"][259 : 259 + len(more_tokens)] *= 20
    save_file(weights, teacher / "model.safetensors")
    metrics, grads = whole_gradient(Engine(recipe), 0)
    assert abs(metrics["loss"]) < 1e-6 and metrics["agreement"] == 1
    assert max(np.abs(grad).max() for grad in grads.values()) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize("on_policy", [False, True])
def test_no_layout_changes_the_step(tmp_path, on_policy):
    """On-policy, the student's vocabulary has more padding than the teacher's, and it samples from that."""
    settings = {"on_policy": on_policy, "quantize": "int8"}
    recipe = tiny.write_alignment(tmp_path, "distill", 4, distill=settings, model=LORA)
    tiny.write_model(tmp_path / ("model" if on_policy else "teacher"), seed=2, vocab_size=400)
    layout = {"model.attention": "splash", "train.accumulation": 2, "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    plain, other = whole_gradient(Engine(recipe, {"data.packing": False})), whole_gradient(Engine(recipe, layout, 8))
    assert plain[0]["loss"] > 0.01
    assert_same(plain[0] | plain[1], other[0] | other[1], atol=2e-5)


@pytest.mark.full
@pytest.mark.parametrize(("on_policy", "model"), [(False, LORA), (True, {})])
def test_the_exported_student_is_nearer_to_its_teacher(tmp_path, on_policy, model):
    recipe = tiny.write_alignment(
        tmp_path, "distill", distill={"on_policy": on_policy}, model=model, train={"steps": 12, "save_every": 12}
    )
    scores = Engine(recipe, {"evaluate.every": 6}).run("train", "export", "evaluate")
    assert scores["tuned"]["versus"]["base"]["loss"]["interval"][1] < 0 <= scores["tuned"]["agreement"] <= 1
