"""The sampling engine with images gives the tokens of a whole pass, and encodes each image once."""

import jax
import numpy as np
import pytest

from tests import images
from tests.tpu_engine.models import cases
from tpu_engine.data.images.columns import image_columns
from tpu_engine.data.images.patches import ImagePatches, ImagePrompt, place
from tpu_engine.generation import image_encoder, prefill
from tpu_engine.generation.sampler import Shape, generate
from tpu_engine.generation.sequences import Sampling, Seed, TokenSequence
from tpu_engine.methods.forward import run_model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.spec.shapes import CacheSize

NORMALIZATION = np.array([[1 / 128] * 3, [-1] * 3], np.float32)


def prompt_of(setup, *parts):
    """A number is so many tokens of text, and a tuple an image's seed, height and width."""
    ids, own = [], []
    for part in parts:
        if isinstance(part, int):
            ids += cases.example(part).tolist()
            continue
        seed, *grid = part
        pixels = np.random.default_rng(seed).integers(0, 256, (*grid, *setup.arch.vision.image_shape(1)[1:]), np.uint8)
        own.append(ImagePatches(str(part), pixels, NORMALIZATION))
        ids += [cases.IMAGE_ID] * own[-1].tokens
    return ImagePrompt(ids, place(ids, cases.IMAGE_ID, own))


def whole_pass(setup, weights, prompts, answers):
    batch = cases.rows(192, *([prompt + answer.ids] for prompt, answer in zip(prompts, answers, strict=True)))._asdict()
    batch |= image_columns([prompt.images for prompt in prompts], 192, setup.arch.vision.image_shape(128))

    def compute(weights, batch):
        return jax.nn.log_softmax((model := Decoder(setup, weights)).head(run_model(model, batch, None)[0]))

    found = np.asarray(jax.jit(compute)(weights, batch))
    return [row[len(p) - 1 + np.arange(len(a.ids)), a.ids] for row, p, a in zip(found, prompts, answers, strict=True)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "axes"), [("qwen3_5", {}), ("qwen3_vl", {"dp": 2, "fsdp": 2}), ("gemma4 two-way", {"tp": 2})]
)
def test_chunks_groups_and_refilled_rows_give_a_whole_passs_tokens(monkeypatch, name, axes):
    monkeypatch.setattr(prefill, "WIDTHS", (32, 32))
    encoded, tower_input = [], image_encoder.tower_input
    monkeypatch.setattr(image_encoder, "tower_input", lambda *given: encoded.extend(given[1]) or tower_input(*given))
    setup, weights = cases.random_model(images.CONFIGS[name], has_images=True)
    parts = [(20, (1, 4, 5), 3, (2, 5, 8), 40), (3, (3, 2, 3), 2), (3, (4, 2, 3), 2), (9,)]
    prompts = [prompt_of(setup, *each) for each in parts]
    sharded = cases.Setup(setup.arch, mesh=cases.mesh(**axes))

    answers = generate(
        sharded, cases.placed(sharded, weights), prompts, Sampling(5, temperature=1, group=3), shape=Shape(1, 128)
    )
    repeated = [prompt for prompt in prompts for _ in range(3)]
    for answer, expected in zip(answers, whole_pass(setup, weights, repeated, answers), strict=True):
        np.testing.assert_allclose(answer.log_probs, expected, atol=1e-4)
    assert len(encoded) == 4


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4 two-way"])
def test_chunks_cover_every_image_and_cut_none_whose_tokens_see_each_other(name):
    setup, _ = cases.random_model(images.CONFIGS[name], has_images=True)
    rng = np.random.default_rng(0)
    for _ in range(100):
        parts = [
            x for _ in range(rng.integers(1, 4)) for x in ((0, *rng.integers(1, 34, 2)), int(rng.integers(1, 600)))
        ]
        prompt = prompt_of(setup, int(rng.integers(1, 600)), *parts)
        sequence = TokenSequence(list(prompt), Sampling(1), Seed((0, 0), 0), prompt.images)
        chunks = prefill.chunks_for(setup, CacheSize(1, 8192, "float32"), sequence)
        ends = np.cumsum([chunk.tokens for chunk in chunks])
        assert all(0 < chunk.tokens <= chunk.width for chunk in chunks) and 0 < len(prompt) - ends[-1] <= 32
        assert sum(chunk.tokens for chunk in chunks if chunk.has_images) >= prompt.images[-1].span.stop
        if setup.arch.vision.two_way_tokens:
            assert not any(placed.span.start < end < placed.span.stop for placed in prompt.images for end in ends)
