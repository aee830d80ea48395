import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.tpu_engine.data.workshop import assistant, examples, runs, user
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.encoding.example_types import pair
from tpu_engine.data.rows import TOKEN
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

DPO = {"method": "dpo"}
PAIR = {"prompt": "the sky", "chosen": "blue", "rejected": "so blue"}
ASK, GOOD, BAD = [user("the sky")], [assistant("blue")], [assistant("so blue")]
FORMS = [
    {"prompt": ASK, "chosen": GOOD, "rejected": BAD},
    {"chosen": ASK + GOOD, "rejected": ASK + BAD},
    {"prompt": "the sky", "chosen": ASK + GOOD, "rejected": ASK + BAD, "messages": ASK + GOOD},
    {
        "conversations": [{"from": "human", "value": "the sky"}],
        "chosen": {"from": "gpt", "value": "blue"},
        "rejected": {"from": "gpt", "value": "so blue"},
    },
    {"chosen": "\n\nHuman: the sky\n\nAssistant: blue", "rejected": "\n\nHuman: the sky\n\nAssistant: so blue"},
    {"prompt": "\n\nHuman: the sky\n\nAssistant:", "chosen": " blue", "rejected": " so blue"},
    {"instruction": "the sky", "chosen_response": "blue", "rejected_response": "so blue"},
]


@pytest.mark.parametrize("row", FORMS)
def test_every_form_of_a_pair_is_the_same(shop, row):
    assert shop.prepare([row], top=DPO).train_digest == shop.prepare([PAIR], top=DPO).train_digest


def test_each_branch_with_the_prompt_is_that_answers_own_example(shop):
    rows = [{"prompt": [*ASK, *BAD, user("q" * i)], "chosen": "blue", "rejected": "so blue"} for i in (1, 2, 3)]
    prepared = shop.prepare(rows, top=DPO, packing=True)
    assert prepared.train_rows == 1
    for example, row in zip(sorted(examples(prepared.train), key=lambda e: len(e["ids"])), rows, strict=True):
        assert runs(shop.tokenizer, example) == ["blue<end>", "so blue<end>"]
        for branch, side in ((1, "chosen"), (2, "rejected")):
            (alone,) = examples(shop.prepare([{"prompt": row["prompt"], "completion": row[side]}]).train)
            for name in ("ids", "positions", "supervised"):  # Less the line break after the end of the turn.
                assert example[name][np.isin(example["branches"], [0, branch])].tolist() == alone[name][:-1].tolist()


def test_an_implicit_prompt_in_raw_text_ends_between_words(shop):
    rows = [{"chosen": "the sky is blue", "rejected": "the sky is black"}]
    assert shop.labels(rows, top=DPO, chat=False) == [[" blue</s>", " black</s>"]]


def test_useless_pairs_are_dropped_and_counted(shop):
    rows = [PAIR, PAIR | {"rejected": "blue"}, PAIR | {"chosen": ""}, {"text": "a"}]
    rows += [{"chosen": ASK + GOOD, "rejected": [user("other"), *BAD]}, PAIR | {"chosen": "x" * 9, "rejected": "x" * 8}]
    dropped = shop.prepare(rows, top=DPO, max_dropped=1, max_completion_length=5).audit["train"]["dropped"]
    assert dropped == {"identical_answers": 2, "empty_answer": 1, "not_a_pair": 1, "different_prompts": 1}


def test_sft_trains_on_the_chosen_answer_and_says_so(shop):
    assert shop.labels([PAIR]) == [["blue<end>"]]
    assert "chosen answer only" in shop.prepare([PAIR]).audit["notes"][0]
    with pytest.raises(BadInput, match="max_prompt_length does not apply to sft"):
        shop.prepare([PAIR], max_prompt_length=5)


@pytest.mark.parametrize("chat", [True, False])
def test_a_reward_model_gets_whole_endings_and_margins(shop, chat):
    rows = [PAIR | {"Margin": "1.5"}, PAIR, PAIR | {"margin": "wide"}]
    prepared = shop.prepare(rows, top={"method": "reward"}, chat=chat)
    first, second = examples(prepared.train)
    assert (first["margin"].sum(), first["margin"][0], second["margin"].any()) == (1.5, 1.5, False)
    assert prepared.audit["train"]["dropped"] == {"bad_margin": 1}
    for branch, answer in ((1, "blue"), (2, "so blue")):
        side = first["ids"][np.isin(first["branches"], [0, branch])].tolist()
        assert side == ChatFormat(shop.tokenizer, Data(chat=chat)).answered_ids("the sky", answer)
    empty = shop.tokenizer.decode(ChatFormat(shop.tokenizer, Data(chat=chat)).answered_ids("the sky", ""))
    assert empty == (
        shop.tokenizer.apply_chat_template([*ASK, assistant("")], tokenize=False) if chat else "<s>the sky</s>"
    )


sizes, limits = st.integers(1, 30), st.none() | st.integers(1, 30)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(sizes, sizes, sizes, sizes, limits, limits, st.sampled_from(["auto", "keep_start", "keep_end"]))
def test_truncation_keeps_every_limit(prompt, chosen, rejected, room, max_prompt, max_answer, mode):
    assume(room > 1)
    data = Data(max_length=room, max_prompt_length=max_prompt, max_completion_length=max_answer, truncation=mode)
    sequences = [
        np.array([(i, False, 0) for i in range(prompt)] + [(base + i, True, 0) for i in range(size)], TOKEN)
        for base, size in ((100, chosen), (200, rejected))
    ]
    tokens, is_cut = pair(sequences, data)
    shared, first, second = (tokens["ids"][tokens["branches"] == branch].tolist() for branch in range(3))
    kept = [*shared, first[0]]
    assert kept == list(range(len(kept)) if mode == "keep_start" else range(prompt - len(kept), prompt))
    assert len(kept) <= (max_prompt or prompt) and len(tokens) <= 2 * room
    for base, (lead, *answer) in ((100, first), (200, second)):
        assert lead == kept[-1] and answer == list(range(base, base + len(answer)))
        assert 1 <= len(answer) <= min(max_answer or room, room - len(kept))
    assert tokens["supervised"].tolist() == (tokens["ids"] >= 100).tolist()
    fits = prompt <= (max_prompt or prompt) and max(chosen, rejected) <= min(max_answer or room, room - prompt)
    assert is_cut != fits
