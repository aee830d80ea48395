"""The engine refills its rows, shares prefills, pauses sequences and resizes its cache, and no token changes by it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.tpu_engine.generation.whole_pass import assert_same_completions, log_probs_after
from tests.tpu_engine.models import cases
from tpu_engine.generation import engine as engine_module
from tpu_engine.generation.decoding import Extras, Visit, decoding_programs
from tpu_engine.generation.engine import Engine, cache_limit
from tpu_engine.generation.prefill import WIDTHS, chunk_widths
from tpu_engine.generation.sampler import as_finished, in_order
from tpu_engine.generation.sequences import FinishReason, Sampling, Seed, StopStrings, TokenSequence
from tpu_engine.generation.weights import for_decoding
from tpu_engine.models.cache import abstract_cache

RANDOM = Sampling(20, temperature=1.0)


@pytest.fixture(scope="module")
def llama():
    return cases.random_model(cases.FAMILIES["llama"])


def engine_of(model, rows, tokens=256):
    decoding = for_decoding(*model)
    return Engine(decoding, cache_limit(decoding.setup, rows, tokens))


def answers(engine, sequences):
    engine.allocate()
    return list(in_order(engine, sequences))


def long_tailed(count, longest=200):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.9, count).astype(int).clip(1, longest).tolist()
    prompts = [rng.integers(3, 250, rng.integers(1, 30)).tolist() for _ in lengths]
    return [
        TokenSequence(prompt, replace(RANDOM, max_new_tokens=length), Seed((0, 7), number))
        for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
    ]


def test_rows_are_refilled_and_a_sequence_depends_on_its_seed_alone(llama):
    engine = engine_of(llama, 4)
    found = answers(engine, long_tailed(100))
    assert [len(each.ids) for each in found] == [each.sampling.max_new_tokens for each in long_tailed(100)]
    assert engine.work.useful >= 0.9 * engine.work.decoded
    assert engine.work.decoded >= 4 * 4 * engine.work.visits  # The devices take several steps in a visit.
    assert answers(engine_of(llama, 4), long_tailed(100)[::-1]) == found[::-1]
    assert_same_completions(answers(engine_of(llama, 1), long_tailed(100)[:9]), found[:9])


def test_a_short_answer_is_handed_out_while_a_long_one_goes_on(llama):
    engine = engine_of(llama, 4)
    engine.allocate()
    long, short = (TokenSequence([5], replace(RANDOM, max_new_tokens=most), Seed((0, 0), 0)) for most in (200, 3))
    assert [each.number for each in next(as_finished(engine, [long, short]))] == [1]
    assert long.finish_reason is None


def test_a_group_shares_a_prefill_of_its_own_width_even_if_it_has_to_wait_for_rows(llama):
    engine = engine_of(llama, 4)
    prompts = [[7] * 20] * 6 + [[8] * 120] * 6
    answers(engine, [TokenSequence(list(ids), RANDOM, Seed((0, 0), number)) for number, ids in enumerate(prompts)])
    assert engine.work.prefilled == 32 + 128


def test_chunks_cover_their_tokens_within_the_padding_allowed():
    rng = np.random.default_rng(0)
    for tokens, padding in rng.integers(0, (3000, 200), (500, 2)).tolist():
        assert tokens - WIDTHS[0] < sum(chunk_widths(tokens, padding)) <= tokens + padding


def test_the_cache_grows_and_shrinks_without_changing_a_token(llama, monkeypatch):
    expected = answers(engine_of(llama, 4), long_tailed(12))
    monkeypatch.setattr(engine_module, "LEAST_SLOTS", 64)
    monkeypatch.setattr(engine_module, "STEPS_BEFORE_SHRINKING", 0)
    monkeypatch.setattr(engine_module, "ROOM_FOR_SHRINKING", 0)
    engine = engine_of(llama, 4)
    sequences = long_tailed(12)
    sizes = []
    for sequence in sequences[:1]:
        engine.add(sequence)
        engine.visit(1)
        sizes.append(engine.rows.size[:2])
    for sequence in sequences[1:]:
        engine.add(sequence)
    while engine.has_work:
        engine.visit(4)
        sizes.append(engine.rows.size[:2])
    assert list(dict.fromkeys(sizes)) == [(1, 64), (4, 64), (4, 256), (1, 256)]
    assert_same_completions([each.answer for each in sequences], expected)


def converse(engine, sequence, turns):
    """Give a sequence these turns, and return the place and the log-probability of each token that the model wrote."""
    written = {}
    engine.add(sequence)
    for turn in [*turns, None]:
        while sequence.finish_reason is None:
            engine.visit()
        written |= dict(enumerate(sequence.answer.log_probs, len(sequence.tokens) - len(sequence.answer.ids)))
        if turn is not None:
            engine.resume(sequence, turn)
    return written


KINDS = ("gemma2", "mpt", "gpt2", "gpt_oss", "qwen3_5_moe", "gemma4", "t5", "nemotron_h", "deepseek_v3")


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.full) for name in KINDS)])
def test_five_turns_equal_one_prefill(family):
    config = cases.shallow(family) if family.startswith("qwen3_5") else cases.FAMILIES[family]
    model = cases.random_model(config)
    rng = np.random.default_rng(1)
    turns = [rng.integers(3, 250, length).tolist() for length in (3, 70, 0, 33)]
    sequence = TokenSequence(
        cases.example(45).tolist(), replace(RANDOM, max_new_tokens=9), Seed((0, 1), 0), pauses=True
    )
    engine = engine_of(model, 1)
    engine.allocate()
    written = converse(engine, sequence, turns)

    whole = log_probs_after(*model, sequence.tokens)
    assert len(written) == 5 * 9
    expected = [whole[place - 1, sequence.tokens[place]] for place in written]
    np.testing.assert_allclose(list(written.values()), expected, atol=2e-4)
    if family != "t5":  # Its source is padded to a power of two.
        assert engine.work.prefilled + engine.work.decoded <= 1.1 * len(sequence.tokens)


def test_a_paused_sequence_is_left_as_it_is_while_others_decode(llama):
    def talker():
        return TokenSequence([5, 6, 7], replace(RANDOM, max_new_tokens=4), Seed((0, 1), 0), pauses=True)

    engine = engine_of(llama, 4)
    engine.allocate()
    alone = converse(engine, talker(), [[9] * 40, [8]])
    for other in long_tailed(2):
        engine.add(other)
    paused = talker()
    engine.add(paused)
    for turn in ([9] * 40, [8], None):
        while engine.has_work:
            engine.visit()
        if turn:
            engine.resume(paused, turn)
            engine.add(long_tailed(3)[2])
    assert paused.answer.log_probs == pytest.approx(list(alone.values())[-4:], abs=1e-5)


def test_a_stop_string_ends_the_answer_with_the_token_that_completes_it(llama):
    def spelled(ids):
        return "".join(f"{token}," for token in ids)

    def asked(sampling):
        return TokenSequence([5, 6], sampling, Seed((0, 1), 0), pauses=True)

    engine = engine_of(llama, 4)
    (plain,) = answers(engine, [asked(RANDOM)])
    stops = StopStrings(("never", f",{plain.ids[5]},{plain.ids[6]}"), spelled)
    sequence = asked(replace(RANDOM, stop_strings=stops))
    (stopped,) = answers(engine, [sequence])
    assert (stopped.ids, stopped.log_probs) == (plain.ids[:7], plain.log_probs[:7])
    assert sequence.finish_reason is FinishReason.STOP

    engine.resume(sequence, [], replace(RANDOM, max_new_tokens=13))
    while engine.has_work:
        engine.visit()
    assert sequence.answer.ids == plain.ids[7:]


def test_scores_are_the_models_own_whatever_the_temperature(llama):
    sequence = TokenSequence([5, 6], Sampling(6, temperature=0.5, top_k=3, scores=True), Seed((0, 1), 0))
    (answer,) = answers(engine_of(llama, 1), [sequence])
    whole = log_probs_after(*llama, sequence.tokens)[1:-1]
    for token, scores, expected in zip(answer.ids, answer.scores, whole, strict=True):
        assert scores.log_prob == pytest.approx(expected[token], abs=1e-5)
        assert list(scores.likeliest) == np.argsort(-expected)[:20].tolist()
        assert list(scores.likeliest.values()) == pytest.approx(-np.sort(-expected)[:20], abs=1e-5)


def test_decoding_writes_the_cache_in_place():
    model = cases.random_model(cases.FAMILIES["llama"] | {"num_hidden_layers": 8})
    engine = engine_of(model, 8, tokens=4096)
    cache = abstract_cache(engine.model.setup, engine.limit)
    visit = Visit.of([None] * 8, 4096, most_steps=1, patience=0)
    program = decoding_programs(engine.model.setup, engine.limit, Extras()).decode
    memory = program.lower(engine.model.weights, cache, visit).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 4
