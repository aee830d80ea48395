"""A key that bears on training is honoured or refused by name, and the providers' rows are read."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from flows.stages import prepare_flow
from tests import tiny
from tests.tpu_engine.data.workshop import WITH_TOOLS, assistant, user
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput

ASK, GOOD, BAD = "When?", "At noon.", "No idea."
TOOL = {"name": "tide", "parameters": {"type": "object"}}
PORT = {"port": "Leith"}
GRPO = {"method": "grpo"}


def calling(**function):
    return assistant("") | {"tool_calls": [{"name": "tide", **function}]}


def with_result(content):
    turns = [user(ASK), calling(arguments=PORT), {"role": "tool", "content": content}, assistant(GOOD)]
    return {"tools": [TOOL], "messages": turns}


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"Masked": "true"}])
def test_a_turn_that_is_switched_off_is_context(shop, flag):
    on_turn = assistant(BAD) | flag
    on_part = assistant([{"type": "text", "text": BAD, **flag}])
    rows = [{"messages": [user(ASK), turn, user("Sure?"), assistant(GOOD)]} for turn in (on_turn, on_part)]
    assert shop.labels(rows) == [[f"{GOOD}<end>"]] * 2


@pytest.mark.parametrize(
    ("row", "turn", "message"),
    [
        ({"label": False}, {}, "method: kto"),
        ({"kto_tag": "false"}, {}, "method: kto"),
        ({"label": 0}, {}, "method: kto"),
        ({"weight": 0.5}, {}, "weight is 0.5"),
        ({"labels": [-100, 4]}, {}, "finds the labels itself"),
        ({"images": ["boat.png"]}, {}, "this model takes no images"),
        ({"chat_template_kwargs": {"a": 1}}, {}, "data.chat_options"),
        ({"reasoning": "The table."}, {}, "columns: {reasoning: reasoning}"),
        ({}, {"loss_weight": 0.3}, r"messages\[1\].loss_weight is 0.3"),
        ({}, {"train_detail": [{"begin_offset": 0}]}, "train_detail"),
    ],
)
def test_what_cannot_be_honoured_is_refused_until_it_is_ignored(shop, row, turn, message):
    rows = [{"messages": [user(ASK), assistant(BAD) | turn], **row}]
    with pytest.raises(BadInput, match=message):
        shop.prepare(rows)
    assert shop.labels(rows, {"ignore": [*row, *turn]}) == [[f"{BAD}<end>"]]


def test_rows_are_left_out_on_request_and_a_class_is_no_verdict(shop):
    rows = [{"prompt": ASK, "completion": text, "label": text == GOOD} for text in (GOOD, BAD, BAD)]
    assert shop.labels(rows, {"where": {"label": True}}) == [[f"{GOOD}<end>"]]
    assert shop.labels([{"train": row.pop("label"), **row} for row in rows]) == [[f"{GOOD}<end>"]]
    assert len(shop.labels([row | {"label": number} for number, row in enumerate(rows)])) == 3


def test_unknown_keys_inside_messages_are_reported(shop):
    rows = [{"id": 1, "messages": [user([{"type": "text", "text": ASK, "lang": "en"}]), assistant(GOOD) | {"mood": 1}]}]
    unused = shop.prepare(rows).audit["train"]["sources"][0]["unused_columns"]
    assert unused == ["id", "messages[].content[].lang", "messages[].mood"]


@pytest.mark.parametrize("function", [{"args": PORT}, {"input": PORT}, {"arguments": json.dumps(json.dumps(PORT))}])
def test_a_calls_arguments_are_found(shop, function):
    rows = [{"tools": [TOOL], "messages": [user(ASK), calling(**function)]}]
    assert shop.labels(rows, chat_template=WITH_TOOLS) == [
        ['CALL {"name": "tide", "arguments": {"port": "Leith"}}<end>']
    ]


@pytest.mark.parametrize("content", [[12, 18], [{"text": "high", "at": 12}, {"text": "low", "at": 18}], {"a": None}])
def test_a_result_that_is_data_is_written_as_json(shop, content):
    assert f"tool\n{json.dumps(content)}<end>" in shop.texts([with_result(content)], chat_template=WITH_TOOLS)[0]


def turns(*pairs, key="content"):
    return [{"role": role, key: [part]} for role, part in pairs]


CONVERSATIONS = {
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "tide", "input_schema": TOOL["parameters"]}],
        "messages": turns(
            ("user", {"type": "text", "text": ASK}),
            ("assistant", {"type": "tool_use", "id": "1", "name": "tide", "input": PORT}),
            ("user", {"type": "tool_result", "tool_use_id": "1", "content": '{"at": 12}'}),
            ("assistant", {"type": "text", "text": GOOD}),
        ),
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": TOOL["parameters"]}}}]},
        "messages": turns(
            ("user", {"text": ASK}),
            ("assistant", {"toolUse": {"toolUseId": "1", "name": "tide", "input": PORT}}),
            ("user", {"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 12}}]}}),
            ("assistant", {"text": GOOD}),
        ),
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": turns(
            ("user", {"text": ASK}),
            ("model", {"functionCall": {"name": "tide", "args": PORT}}),
            ("user", {"functionResponse": {"name": "tide", "response": {"at": 12}}}),
            ("model", {"text": GOOD}),
            key="parts",
        ),
    },
    "llama-factory": {
        "tools": json.dumps([TOOL]),
        "messages": turns(
            ("system", {"type": "text", "value": "S"}),
            ("user", {"type": "text", "value": ASK}),
            ("assistant", {"type": "tool_call", "value": json.dumps({"name": "tide", "arguments": PORT})}),
            ("tool", {"type": "text", "value": '{"at": 12}'}),
            ("assistant", {"type": "text", "value": GOOD}),
        ),
    },
}


@pytest.mark.parametrize("provider", CONVERSATIONS)
def test_a_providers_conversation_is_openais(shop, provider):
    expected = shop.texts([with_result('{"at": 12}') | {"system": "S"}], chat_template=WITH_TOOLS)
    assert shop.texts([CONVERSATIONS[provider]], chat_template=WITH_TOOLS) == expected


def scored(text, score):
    return {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}


def candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [user(ASK)]},
            "preferred_output": [assistant(GOOD)],
            "non_preferred_output": [assistant(BAD)],
        },
        {"contents": [{"role": "user", "parts": [{"text": ASK}]}], "completions": [scored(BAD, 0), scored(GOOD, 1)]},
        {"messages": [user(ASK), {"candidates": [candidate(BAD, "non-preferred"), candidate(GOOD, "preferred")]}]},
    ],
)
def test_a_providers_pair_is_read(shop, row):
    assert shop.labels([row], top={"method": "dpo"}) == [[f"{GOOD}<end>", f"{BAD}<end>"]]


@pytest.mark.parametrize(
    "row", [{"messages": [user(ASK)], "answer": "4"}, {"prompt": [user(ASK)], "reward_model": {"ground_truth": "4"}}]
)
def test_a_prompts_reference_is_found_in_parquet(shop, row):
    pq.write_table(pa.Table.from_pylist([row]), shop.folder / "rows.parquet")
    assert Rows(shop.prepare(str(shop.folder / "rows.parquet"), top=GRPO).train).note(0)["answer"] == "4"


def test_a_reward_that_needs_a_reference_refuses_rows_without_one(tmp_path, quick_flows):
    recipe = tiny.write_project(tmp_path, method="grpo", grpo={"rewards": ["exact_match"]})
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": ASK, "answer": "4"}, {"prompt": ASK, "answer": ""}])
    with pytest.raises(BadInput, match=r"exact_match compares .* 1 of 2 rows have none, first at .*line 2"):
        prepare_flow(str(recipe))


@pytest.mark.parametrize(("method", "column"), [("grpo", "answer"), ("sft", "solution")])
def test_a_hint_suits_the_method_and_works(shop, method, column):
    rows = [{"problem": "2 + 2?", "solution": "Add them: 4.", "answer": "4"}]
    with pytest.raises(BadInput) as refusal:
        shop.prepare(rows, top={"method": method})
    hint = yaml.safe_load(re.search("`(.*)`", str(refusal.value))[1])
    assert hint == {"columns": {"prompt": "problem", "completion": column}}
    assert shop.prepare(rows, hint, top={"method": method}).train_rows == 1


def test_rows_inside_an_object_and_a_list_in_the_first_column(shop):
    rows = [{"prompt": ASK, "completion": text} for text in (GOOD, BAD)]
    expected = shop.texts(rows)
    for wrapper in ({"data": rows, "version": "1.1"}, {"version": [1], "examples": rows}):
        assert shop.texts(shop.write(json.dumps(wrapper), "wrapped.json")) == expected
    assert shop.texts([{"examples": ["a", "b"], **row} for row in rows]) == expected


def test_parquet_whose_schema_contradicts_its_chunks_is_refused(shop):
    path = shop.folder / "rows.parquet"
    pq.write_table(pa.table({"text": ["a"]}), path)
    optional, required = b"%\x02\x18\x04text", b"%\x00\x18\x04text"
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(BadInput, match="not a readable parquet file"):
        shop.prepare(str(path))
    pq.write_table(pa.Table.from_pylist([{}]), path)
    with pytest.raises(BadInput):
        shop.prepare(str(path))


@pytest.mark.parametrize(
    "cell", ["x" * 2**19, ["x" * 2**19], [{"role": "user", "content": "x" * 2**19}]], ids=["text", "list", "messages"]
)
def test_parquets_dictionaries_count_for_each_row(shop, cell):
    path = shop.folder / "rows.parquet"
    pq.write_table(pa.table({"text": pa.chunked_array([pa.array([cell])] * 1000)}), path)
    assert path.stat().st_size < 10**5
    with pytest.raises(BadInput, match="expands past the limit"):
        shop.prepare(str(path))
