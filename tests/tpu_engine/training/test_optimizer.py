import numpy as np
import pytest

from tpu_engine.recipe.schema import Model, Recipe, Train
from tpu_engine.training.optimizer import init, learning_rate, update


def updated(train, weights, gradients):
    recipe = Recipe(model=Model(source="model"), train=train)
    state = init(recipe, weights)
    for grads in gradients:
        weights, state, _ = update(recipe, weights, state, grads, train.learning_rate)
    return weights


def test_lion_moves_by_the_sign_of_its_momentum_and_norms_do_not_decay():
    train = Train(optimizer="lion", learning_rate=0.1, weight_decay=0.5, max_grad_norm=None)
    weights = {
        "layers.q.weight": np.ones((1, 1, 2), np.float32),
        "layers.attn_norm.weight": np.ones((1, 2), np.float32),
    }
    steps = [{name: x * np.float32(slope) for name, x in weights.items()} for slope in ([1, 1], [-0.05, -0.2])]
    found = updated(train, weights, steps)  # The second sign is that of 0.9 * 0.01 + 0.1 * slope.
    np.testing.assert_allclose(found["layers.attn_norm.weight"][0], [0.8, 1.0], atol=1e-6)
    np.testing.assert_allclose(found["layers.q.weight"][0, 0], [0.85 * 0.95 - 0.1, 0.85 * 0.95 + 0.1], atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_stacked_layers_update_as_separate_tensors_do_in_pytorch(reference, name):
    betas = (0.8, 0.95) if name == "adamw" else None
    train = Train(optimizer=name, betas=betas, learning_rate=0.01, weight_decay=0.1, max_grad_norm=None)
    start, *steps = np.random.default_rng(0).standard_normal((4, 2, 128, 160), np.float32)
    steps[2][1] *= 30  # Adafactor clips this layer's update, and not the other's.
    found = updated(train, {"layers.q.weight": start}, [{"layers.q.weight": x} for x in steps])
    expected = reference("optimizers.updated", name=name, weights=start, gradients=steps, rate=0.01, weight_decay=0.1)
    np.testing.assert_allclose(found["layers.q.weight"], expected, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"schedule": "constant"}, {"schedule": "constant_with_warmup"}),
        ({"schedule": "linear"}, {"schedule": "linear"}),
        ({"schedule": "cosine", "learning_rate_end": 0.1}, {"schedule": "cosine_with_min_lr", "min_lr": 0.1}),
    ],
)
def test_schedules_match_transformers(reference, ours, theirs):
    found = [learning_rate(Train(learning_rate=0.5, warmup_steps=3, **ours), step, 10) for step in range(1, 11)]
    assert found == pytest.approx(reference("optimizers.rates", rate=0.5, warmup=3, steps=10, **theirs))
    by_ratio = Train(learning_rate=0.5, warmup_ratio=0.21, **ours)  # transformers rounds 2.1 steps up.
    assert [learning_rate(by_ratio, step, 10) for step in range(1, 11)] == found
