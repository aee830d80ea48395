"""Agents' logs and well-known data sets are read as what they mean, and no hint damages a row."""

import json
import re

import pytest

from tests.tpu_engine.data.workshop import WITH_TOOLS, assistant, user
from tpu_engine.data.encoding.example_types import PAIR, PROMPT, SINGLE
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import DataSource

ASK, ANSWER = "When is high tide?", "At noon."
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOL = {"name": "tide", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]


def read(row, example_type=SINGLE, **source):
    return RowParser(DataSource(source="a/b", **source), chat=True, example_type=example_type).read(row)


def turns(row, **source):
    _, sample = read(row, **source)
    return sample.prompt + sample.answers[0]


def call(port, **more):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}, **more}


def call_item(port):
    arguments = json.dumps({"port": port})
    return {"type": "function_call", "id": "fc_1", "call_id": port, "name": "tide", "arguments": arguments}


ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": text} for text in ("Two ports.", "Ask.")]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
    call_item("Leith"),
    call_item("Oban") | {"status": "completed"},
    {"type": "function_call_output", "call_id": "Leith", "output": "12:00"},
    {"type": "function_call_output", "call_id": "Oban", "output": [{"type": "input_text", "text": "12:05"}]},
    {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
    assistant([{"type": "output_text", "text": ANSWER, "annotations": []}]) | {"type": "message"},
]


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": ITEMS, "system": "Be brief."},
        {"input": ITEMS, "instructions": "Be brief."},
        {"input": ASK, "output": json.dumps(ITEMS[1:]), "instructions": "Be brief."},
    ],
)
def test_items_of_the_responses_api(columns):
    row = columns | {"tools": [{"type": "function", **TOOL}]}
    calls = [call(port, id=port) for port in ("Leith", "Oban")]
    assert read(row)[1].tools == TOOLS
    assert turns(row) == [
        {"role": "system", "content": "Be brief."},
        user(ASK),
        assistant("Let me look.") | {"reasoning_content": "Two ports.\n\nAsk.", "tool_calls": calls},
        {"role": "tool", "content": "12:00", "tool_call_id": "Leith"},
        {"role": "tool", "content": "12:05", "tool_call_id": "Oban"},
        assistant(ANSWER),
    ]


def test_items_that_cannot_be_trained_on_as_they_are():
    with pytest.raises(BadRow, match="web_search_call"):
        read({"messages": [user(ASK), {"type": "web_search_call", "id": "a"}, assistant(ANSWER)]})
    with pytest.raises(BadInput, match=r"messages\[2\] has a part or a call whose weight"):
        read({"messages": [user(ASK), assistant("So."), call_item("Oban") | {"weight": 0}]})


def test_channels():
    messages = [
        user(ASK),
        assistant("Ask.") | {"channel": "analysis"},
        assistant('{"port": "Leith"}') | {"channel": "commentary", "recipient": "functions.tide"},
        {"role": "tool", "name": "functions.tide", "content": "12:00", "channel": "commentary"},
        assistant("See the table.") | {"channel": "analysis"},
        assistant(ANSWER) | {"channel": "final"},
    ]
    assert turns({"messages": messages}) == [
        user(ASK),
        assistant("") | {"reasoning_content": "Ask.", "tool_calls": [call("Leith")]},
        {"role": "tool", "name": "tide", "content": "12:00"},
        assistant(ANSWER) | {"reasoning_content": "See the table."},
    ]
    assert turns({"messages": [user(ASK), assistant(ANSWER) | {"channel": "email"}]})[1] == assistant(ANSWER)


XLAM_PARAMETERS = {
    "port": {"description": "A port.", "type": "str", "default": "Oban"},
    "type": {"type": "List[Tuple[float, float]], optional"},
    "days": {"type": "Union[int, str], default=1"},
}
XLAM = {
    "id": 7,
    "query": ASK,
    "tools": json.dumps([{"name": "tide", "parameters": XLAM_PARAMETERS}]),
    "answers": json.dumps([call(port)["function"] for port in ("Leith", "Oban")]),
}


@pytest.mark.parametrize("columns", [{}, {"prompt": "query", "completion": "answers"}])
def test_xlams_answers_are_calls(shop, columns):
    label, sample = read(XLAM, columns=columns)
    assert (label, sample.answers) == ("xlam", [[assistant("") | {"tool_calls": [call("Leith"), call("Oban")]}]])
    properties = {
        "port": {"type": "string", "description": "A port.", "default": "Oban"},
        "type": {"type": "array", "items": {"type": "array", "items": {"type": "number"}}},
        "days": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    }
    assert sample.tools[0]["function"]["parameters"] == SCHEMA | {"properties": properties}
    ((trained,),) = shop.labels([XLAM], {"columns": columns}, chat_template=WITH_TOOLS, max_length=1024)
    assert trained.count("CALL {") == 2
    assert read(XLAM, PROMPT, columns=columns)[1].note["answer"] == XLAM["answers"]


def test_json_that_is_no_call_stays_text():
    record = '[{"name": "Leith", "depth": 4}]'
    assert turns({"prompt": ASK, "completion": record, "tools": TOOLS})[1] == assistant(record)
    assert turns({"prompt": ASK, "completion": XLAM["answers"]})[1] == assistant(XLAM["answers"])


@pytest.mark.parametrize("columns", [{}, {"prompt": "question", "completion": "answers"}])
@pytest.mark.parametrize(
    "answers", [{"text": ["at noon", "noon"], "answer_start": [13, 16]}, '[{"text": "at noon", "answer_start": 13}]']
)
def test_squads_first_span_is_the_answer(columns, answers):
    row = {"title": "Tides", "context": "High tide is at noon.", "question": ASK, "answers": answers}
    assert turns(row, columns=columns) == [user(f"{ASK}\n\nHigh tide is at noon."), assistant("at noon")]
    assert read(row, PROMPT, columns=columns)[1].note["answer"] == "at noon"
    with pytest.raises(BadRow, match="empty"):
        read(row | {"answers": {"text": [], "answer_start": []}}, columns=columns)


def test_helpsteers_grade_chooses_the_response(shop):
    context = [user("Hi."), assistant("Hello."), user(ASK)]
    rows = [{"context": context, "response1": "A", "response2": "B", "overall_preference": n} for n in (-2, "1", 0, 0)]
    pairs = [read(row, PAIR)[1] for row in rows[:2]]
    assert [pair.prompt for pair in pairs] == [context] * 2
    assert [[side[0]["content"] for side in pair.answers] for pair in pairs] == [["A", "B"], ["B", "A"]]
    assert shop.prepare(rows, top={"method": "dpo"}, max_dropped=0).audit["train"]["dropped"] == {"tie": 2}
    with pytest.raises(BadInput, match="neither is always the chosen one"):
        read(rows[0], PAIR, columns={"prompt": "context", "chosen": "response1", "rejected": "response2"})


@pytest.mark.parametrize(("gap", "columns"), [("\n\n\n", {}), (" ", {"messages": "chat"})])
def test_glaives_transcripts(gap, columns):
    listed = "\n\n".join(json.dumps(tool, indent=4) for tool in (TOOL, TOOL | {"name": "ebb"}))
    chat = [
        f"USER: {ASK}",
        """ASSISTANT: <functioncall> {"name": "tide", "arguments": '{"port": "St John\\'s"}'} <|endoftext|>""",
        'FUNCTION RESPONSE: {"at": 12}',
        f"ASSISTANT: {ANSWER} <|endoftext|>",
    ]
    row = {"system": f"SYSTEM: Use these if required -\n{listed}\n", "chat": gap.join(chat) + gap}
    assert [tool["function"]["name"] for tool in read(row, columns=columns)[1].tools] == ["tide", "ebb"]
    assert turns(row, columns=columns) == [
        {"role": "system", "content": "Use these if required"},
        user(ASK),
        assistant("") | {"tool_calls": [call("St John's")]},
        {"role": "tool", "content": '{"at": 12}'},
        assistant(ANSWER),
    ]


THOUGHT = assistant(f"<think>See the table.</think>{ANSWER}")


def hint(row, **source):
    with pytest.raises(BadInput) as refused:
        read(row, **source)
    return re.search(r"`ignore: \[(.*?)\]`", str(refused.value))[1], str(refused.value)


def test_ignoring_a_column_leaves_the_messages_reasoning(shop):
    row = {"reasoning": "on", "messages": [user(ASK), THOUGHT]}
    name, message = hint(row)
    assert "columns:" not in message
    ((trained,),) = shop.labels([row], {"ignore": [name]})
    assert "See the table." in trained
    assert turns(row, ignore=[name, "messages.reasoning"])[1] == assistant(ANSWER)
    with pytest.raises(BadRow, match="other reasoning than the column"):
        read(row, columns={"reasoning": "reasoning"})
    with pytest.raises(BadInput, match="could mean the column"):
        shop.prepare([{"messages": row["messages"]}, row], {"ignore": [name]})


def test_ignoring_a_column_leaves_the_turns_flags():
    messages = [user(ASK), assistant("No idea.") | {"weight": 0}, user("Sure?"), assistant(ANSWER)]
    row = {"weight": 0.5, "messages": messages}
    assert turns(row, ignore=[hint(row)[0]]) == messages
    row = {"weight": 1, "messages": [user(ASK), assistant(ANSWER) | {"weight": 0.5}]}
    ignore = [hint(row)[0]]
    assert turns(row, ignore=ignore)[1] == assistant(ANSWER)
    with pytest.raises(BadRow, match="weight is 0"):
        read(row | {"weight": 0}, ignore=ignore)
