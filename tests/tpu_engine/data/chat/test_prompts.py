import pytest

from tests.tpu_engine.data.workshop import assistant, examples, user
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

GRPO = {"method": "grpo"}
TALK = [user("a"), assistant("b"), user("c")]
SYSTEM = {"role": "system", "content": "s"}
ROWS = [
    ({"prompt": "q", "level": 3, "tags": ["é"]}, "q", None),
    ({"question": "q", "answer": 42}, "q", "42"),
    ({"question": "q", "answer": ""}, "q", None),
    ({"text": "q"}, "q", None),
    ({"prompt": "q", "chosen": "yes", "rejected": "no"}, "q", "yes"),
    ({"prompt": TALK, "solution": "d"}, TALK, "d"),
    ({"messages": TALK}, TALK, None),
    ({"messages": [*TALK, assistant("d")], "system": "s"}, [SYSTEM, *TALK], "d"),
]


@pytest.mark.parametrize("chat", [True, False])
def test_a_row_is_the_prompt_to_generate_from_with_a_note(shop, chat):
    prepared = shop.prepare([row for row, *_ in ROWS], top=GRPO, packing=True, chat=chat)
    rows = Rows(prepared.train)
    assert (len(rows), rows.digest) == (len(ROWS), prepared.train_digest)
    for i, (example, (row, prompt, answer)) in enumerate(zip(examples(prepared.train), ROWS, strict=True)):
        assert rows.note(i) == {"prompt": prompt, "answer": answer, "columns": row}
        assert example["ids"].tolist() == ChatFormat(shop.tokenizer, Data(chat=chat)).prompt_ids(prompt)
        assert not example["supervised"].any()


def test_the_reference_answer_is_part_of_the_digest(shop):
    assert len({shop.prepare([{"prompt": "q", "answer": a}], top=GRPO).train_digest for a in "12"}) == 2


def test_a_long_prompt_keeps_its_end_and_leaves_room_for_the_answer(shop):
    rows, options = [{"prompt": "0123456789"}], {"top": GRPO, "chat": False, "max_length": 8}
    assert shop.texts(rows, **options) == ["6789"]
    assert shop.texts(rows, **options, max_completion_length=2, max_prompt_length=5) == ["56789"]
    with pytest.raises(BadInput, match="leaves no room for a prompt"):
        shop.prepare(rows, **options, max_completion_length=8)
