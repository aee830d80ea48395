"""What `podtune generate` wrote is trained on with the answer that it gave."""

import pytest

from tests.tpu_engine.data.workshop import assistant, user
from tpu_engine.data.encoding.example_types import PROMPT
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.methods.kto.examples import JUDGED
from tpu_engine.recipe.data import DataSource

ADDED = {"generated": "new", "finish_reason": "stop"}
WITH_OLD_ANSWERS = [
    {"question": "q", "answer": "old"},
    {"instruction": "q", "input": "", "output": "old"},
    {"messages": [user("q"), assistant("old")]},
    {"prompt": "q", "chosen": "old", "rejected": "bad"},
]


def read(row, chat=True, **more):
    options = {key: more.pop(key) for key in ["example_type"] if key in more}
    return RowParser(DataSource(source="rows.jsonl", **more), chat, **options).read(row)[1]


def conversation(sample):
    return sample.prompt + sample.answers[0]


@pytest.mark.parametrize("row", WITH_OLD_ANSWERS)
def test_an_old_answer_is_never_taken_in_silence(row):
    for added in (ADDED, {"generated": "new"}):
        with pytest.raises(BadInput, match=r"`columns: \{completion: generated\}`.*`ignore: \[generated\]`"):
            read(row | added)
    assert conversation(read(row | ADDED, columns={"completion": "generated"})) == [user("q"), assistant("new")]
    assert conversation(read(row | ADDED, ignore=["generated"])) == [user("q"), assistant("old")]
    assert read(row | ADDED, example_type=PROMPT).note["answer"] == "old"


@pytest.mark.parametrize("row", [{"prompt": "q"}, {"text": "q"}, {"messages": [user("q")], "id": 3, "sample": 1}])
def test_the_only_answer_needs_no_setting(row):
    assert conversation(read(row | ADDED)) == [user("q"), assistant("new")]


def test_reasoning_calls_labels_and_raw_prompts_are_kept_and_cut_answers_are_not():
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": '{"port": "a"}'}}
    row = {"ask": "q", "tools": [{"name": "tide"}], **ADDED, "reasoning": "why", "tool_calls": [call]}
    sample = read(row, columns={"prompt": "ask"})
    (turn,) = sample.answers[0]
    assert (turn["reasoning_content"], turn["tool_calls"][0]["function"]["arguments"]) == ("why", {"port": "a"})
    assert sample.tools and conversation(read({"prompt": "q", **ADDED}, chat=False)) == "qnew"
    assert not read({"prompt": "q", "label": False, **ADDED}, example_type=JUDGED).is_desirable
    with pytest.raises(BadInput, match="marks an unwanted answer"):
        read({"prompt": "q", "label": False, **ADDED})
    with pytest.raises(BadRow, match="has no end"):
        read({"prompt": "q", "generated": "ne", "finish_reason": "length"})


def test_another_column_of_that_name_is_left_alone():
    assert read({"text": "An essay.", "generated": "1"}).answers == ["An essay."]
    named = read({"question": "q", "answer": "old", **ADDED}, columns={"completion": "answer"})
    assert conversation(named)[-1] == assistant("old")
