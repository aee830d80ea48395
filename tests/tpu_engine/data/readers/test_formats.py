"""One data set, saved in every way that we read, gives the same tokens and masks."""

import csv
import gzip
import io
import json
import time
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tpu_engine.data.workshop import SHARED, WITH_TOOLS, assistant, numbered, user
from tpu_engine.data.readers.json import read_json
from tpu_engine.data.readers.tables import read_delimited
from tpu_engine.data.record import Record
from tpu_engine.errors import BadInput

PAIRS = [
    ("Is it café, or “cafe”?", "None"),
    ('Say "hi"; twice', "N/A"),
    ("Bond’s number", "007"),
    ("one\n\nplus one", "2"),
    ("a\tb|c", "two\nlines, €5"),
]
ROWS = [{"prompt": q, "completion": a} for q, a in PAIRS]
HEADER = ("prompt", "completion")


def table(rows=(HEADER, *PAIRS), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
        for cell in (cell for row in page.iter_rows() for cell in row if cell.value == 7):
            cell.number_format = "000"
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO(), compression="zstd")
    return content.getvalue()


def talk(speaker, said, asker, answerer):
    return [[{speaker: asker, said: q}, {speaker: answerer, said: a}] for q, a in PAIRS]


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MESSAGES = [{"messages": turns} for turns in talk("role", "content", "user", "assistant")]
BARE = [row["messages"] for row in MESSAGES]
FILES = {
    **{f"{code}.jsonl": JSONL.encode(code) for code in ("utf-8-sig", "utf-16")},
    **{f"{code}.csv": table().encode(code) for code in ("utf-8", "utf-8-sig", "utf-16")},
    "big-end.json": ("\ufeff\n" + json.dumps(ROWS, indent=1)).encode("utf-16-be"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "number.jsonl": JSONL.replace('"2"', "2"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.gz": gzip.compress(table().encode("utf-16")),
    "crlf.CSV": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
    "a.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": table(
        [["Export, May", ""], ["Prompt"], [], [" Prompt ", "COMPLETION"], *PAIRS[:2], ["", ""], *PAIRS[2:]]
    ),
    "margins.csv": table([("", *row, "") for row in (HEADER, *PAIRS)]),
    "a.xlsx": workbook([["Read me"]], [["Title"], [], HEADER, *((q, int(a) if a.isdigit() else a) for q, a in PAIRS)]),
    "a.parquet": parquet(ROWS),
    "messages.jsonl": MESSAGES,
    "messages.parquet": parquet(MESSAGES),
    "messages.csv": table([["messages"], *([json.dumps(row["messages"])] for row in MESSAGES)]),
    "bare.jsonl": BARE,
    "bare.json": json.dumps(BARE, indent=2),
    "bare-lines.json": "[" + ",\n".join(map(json.dumps, BARE)) + "]",
    "bare-pretty.jsonl": "\n".join(json.dumps(turns, indent=2) for turns in BARE),
    "bare-wrapped.json": json.dumps({"data": BARE}, indent=2),
    "broken-after-key.json": json.dumps(MESSAGES).replace(": [", ":\n["),
    "parts.jsonl": [{"messages": [user([{"type": "text", "text": q}]), assistant([q[:0], a])]} for q, a in PAIRS],
    "sharegpt.jsonl": [{"id": 1, "conversations": turns} for turns in talk("from", "value", "human", "gpt")],
    "alpaca.jsonl": [
        {"instruction": q.partition("\n\n")[0], "input": q.partition("\n\n")[2], "output": a, "text": "x"}
        for q, a in PAIRS
    ],
    "qa.jsonl": [{"Question": q, "Answer": a} for q, a in PAIRS],
    "io.jsonl": [{"input": q, "output": a} for q, a in PAIRS],
    "turns.jsonl": [{"prompt": [user(q)], "completion": [assistant(a)]} for q, a in PAIRS],
    "transcript.jsonl": [{"text": f"\n\nHuman: {q}\n\nAssistant: {a}"} for q, a in PAIRS],
    "pairs.jsonl": [{"prompt": q, "chosen": a, "rejected": "no"} for q, a in PAIRS],
    "mixed.jsonl": ROWS[:2] + MESSAGES[2:],
}
MAPPED = {
    "columns.csv": (
        table([["A title"], ["Ask", "Text"], *PAIRS]),
        {"columns": {"prompt": "ask", "completion": "text"}},
    ),
    "template.jsonl": ([{"q": q[1:], "c": q[0], "answer": a} for q, a in PAIRS], {"template": {"prompt": "{c}{q}"}}),
    "wmt.jsonl": ([{"translation": {"fr": a, "en": q}} for q, a in PAIRS], {"languages": ["en", "fr"]}),
    "languages.csv": (table([["en", "fr"], *PAIRS]), {"languages": ["en", "fr"]}),
    "sheet.xlsx": (workbook([HEADER, ("a", "b")], [HEADER, *PAIRS]), {"config": "sheet2"}),
    **{f"{code}.jsonl": (JSONL.encode(code), {"encoding": code}) for code in ("cp1252", "utf-16-le", "utf-16-be")},
    "marked.csv": (table().encode("utf-8-sig"), {"encoding": "cp1252"}),
    "gb.csv": (table().encode("gb18030"), {"encoding": "gb18030"}),
}


@pytest.mark.parametrize("name", [*FILES, *MAPPED])
def test_every_form_gives_the_same_rows(shop, name):
    content, source = MAPPED.get(name) or (FILES[name], None)
    found, expected = shop.prepare(shop.write(content, name), source), shop.prepare(ROWS)
    assert (found.train_digest, found.audit["train"]["rows_read"]) == (expected.train_digest, len(PAIRS))


def test_those_rows_are_the_text_that_was_saved(shop):
    assert shop.texts(ROWS) == [f"<s><turn>user\n{q}<end>\n<turn>assistant\n{a}<end>\n" for q, a in PAIRS]
    assert shop.labels(shop.write("prompt,completion\na, b\nc, d", "a.csv")) == [[" b<end>"], [" d<end>"]]
    assert shop.labels(shop.write('{"prompt": "a", "completion": 2.50}')) == [["2.50<end>"]]


def test_the_audit_says_what_was_detected(shop):
    def source(name):
        return shop.prepare(shop.write(FILES[name], name)).audit["train"]["sources"][0]

    assert (source("sharegpt.jsonl")["layouts"], source("sharegpt.jsonl")["unused_columns"]) == (
        {"sharegpt": 5},
        ["id"],
    )
    assert source("alpaca.jsonl")["layouts"] == {"alpaca": 5}
    assert "header is on line 4" in source("title.csv")["notes"][0]["note"]


def test_plain_text_is_a_row_a_line(shop):
    assert shop.texts(shop.write("one, two\r\n\r\n  three\r\n", "a.txt")) == ["<s>one, two</s>", "<s>  three</s>"]


def test_a_template_only_substitutes(shop):
    rows = [{"quote": "{author}", "author": "Ann", "tags": ["a"]}]
    assert shop.texts(rows, {"template": '{"q": {quote}} {{x}} {tags}'}) == ['<s>{"q": {author}} {x} ["a"]</s>']
    with pytest.raises(BadInput, match=r"no column 'quote\.__class__'; the columns are quote, author, tags"):
        shop.prepare(rows, {"template": "{quote.__class__}"})


def test_sharegpt_tool_turns_equal_openais(shop):
    function = {"name": "f", "arguments": {"x": 1}}
    spoken = {"human": "q", "function_call": json.dumps(function), "observation": "r", "gpt": "a"}
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in spoken.items()], "tools": '[{"name": "f"}]'}
    turns = [user("q"), {"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": "r"}]
    openai = {"messages": [*turns, assistant("a")], "tools": [{"type": "function", "function": {"name": "f"}}]}
    first, second = shop.texts([sharegpt, openai], chat_template=WITH_TOOLS)
    assert first == second and "CALL" in first


GOOD = '{"prompt": "a", "completion": "b"}\n'
BAD_ROWS = {
    "invalid_json": b'{"prompt": "a", "comp',
    "invalid_json ": b'{"text": "a", "text": "b"}',
    "too_deep": b"[" * 100_000,
    "too_deep ": b'{"text": "a", "b": ' + b"[" * 70 + b"]" * 70 + b"}",
    "bad_encoding": rb'{"text": "\ud83d"}',
    "not_a_row": b"7",
    "unknown_layout": b'{"prompt": "a"}',
    "missing_value": b'{"prompt": "a", "completion": null}',
    "empty_prompt ": json.dumps({"messages": [user(""), assistant("b")]}).encode(),
    "unknown_role": b'{"messages": [{"role": "narrator", "content": "a"}]}',
    "not_text": b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
    "bad_messages": b'{"messages": "hello"}',
    "no_answer": b'{"messages": [{"role": "user", "content": "a"}]}',
    "empty_answer": b'{"prompt": "a", "completion": " "}',
    "empty_prompt": b'{"prompt": "", "completion": "b"}',
}


@pytest.mark.parametrize("reason", BAD_ROWS)
def test_a_bad_row_is_dropped_with_its_file_and_line(shop, reason):
    path = shop.write((GOOD + "\n").encode() + BAD_ROWS[reason] + b"\n" + GOOD.encode())
    audit = shop.prepare(path).audit["train"]
    assert (audit["rows_read"], audit["rows_used"], audit["dropped"]) == (3, 2, {reason.strip(): 1})
    assert (audit["dropped_rows"][0]["file"], audit["dropped_rows"][0]["line"]) == (path, 3)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("Gdzie są łąki", "cp1250"),
        ("Doğru mu, kardeşim", "cp1254"),
        ("Да, я", "cp1251"),
        ("Un café", "cp1252"),
        ("Море: the tide", "utf-16-le"),
        ("The tide", "utf-16-be"),
    ],
)
def test_text_that_is_not_utf_8_is_refused_until_its_encoding_is_given(shop, text, code):
    path = shop.write(f"{text}\n".encode(code), "a.txt")
    with pytest.raises(BadInput, match=r"a\.txt: line 1 is not utf-8 text.*`encoding`"):
        shop.prepare(path)
    assert shop.texts(path, {"encoding": code}) == [f"<s>{text}</s>"]


def test_a_file_of_one_conversation_is_one_row(shop):
    assert shop.texts(shop.write(json.dumps(BARE[0], indent=2), "a.json")) == shop.texts(ROWS[:1])
    path = shop.write(json.dumps(BARE[0], indent=2), "b.json")
    assert shop.texts(path, {"columns": {"text": "content"}}) == [f"<s>{said}</s>" for said in PAIRS[0]]


def test_lines_are_counted_through_quoted_newlines_and_arrays(shop):
    def dropped(content, name):
        rows = shop.prepare(shop.write(content, name), max_dropped=1).audit["train"]["dropped_rows"]
        return {row["line"]: row["reason"] for row in rows}

    content = 'prompt,completion\n"a\nb",c\nd,e,f\n"g" h,i\nprompt,completion\nj\n'
    assert dropped(content, "a.csv") == {4: "extra_cells", 5: "bad_quotes", 6: "repeated_header", 7: "empty_answer"}
    assert dropped(json.dumps([{"text": "a"}, {"text": ""}], indent=1), "a.json") == {5: "empty_answer"}


def past_its_dictionary():
    """The second run, of 30 values, refers to entry 162 of 2."""
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["a"] * 20 + ["b"] * 30}), file, compression="none")
    return file.getvalue().replace(b"\x28\x00\x3c\x01", b"\x28\x00\x3c\xa2")


def zip_bomb():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 70_000_000)
    return content.getvalue()


REFUSED = {
    "unknown.jsonl": ([{"foo": "a", "bar": "b"}], r"columns are foo, bar.*columns: \{prompt: COLUMN"),
    "both.jsonl": ([ROWS[0] | {"text": "c"}], r"line 1.*more than one way.*columns: \{prompt: prompt, completion: c"),
    "two.jsonl": ([ROWS[0] | {"answer": "c"}], "columns are prompt, completion, answer.*more than one way"),
    "wmt.jsonl": (MAPPED["wmt.jsonl"][0], r"languages: \[en, fr\]"),
    "headless.csv": (table(PAIRS), "fit no layout"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c", "line 1.*twice"),
    "quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', "quote.csv, line 3"),
    "cyrillic.csv": ("prompt,completion\nПривет,мир".encode("cp1251"), "line 2.*`encoding`"),
    "one-row.jsonl": (JSONL.encode() + '{"text": "café"}\n'.encode("cp1252"), "line 6 is not utf-8.*`encoding`"),
    "late.txt": (b"a\r\n" * 2**19 + b"b\rc\xe9\r", f"line {2**19 + 2} is not utf-8"),
    "half.txt": ("a\nb\nc".encode("utf-16")[:-1], "line 3 is not utf-16-le"),
    "utf-32.jsonl": (JSONL.encode("utf-32"), "line 1 .*zero bytes.*; save the file as UTF-8"),
    "syntax.json": ('[\n{"text": "a"},\n{"text": oops}]', "syntax.json, line 3: it is not valid JSON"),
    "cut.json": ('[{"text": "a"},\n', "cut short"),
    "cut.jsonl.gz": (FILES["a.jsonl.gz"][:-20], "damaged or cut short"),
    "json.txt": (JSONL, r"name it \.jsonl"),
    "empty.jsonl": ("", "has no rows"),
    "empty.csv": ("prompt,completion\n", "has no rows"),
    "sheets.xlsx": (MAPPED["sheet.xlsx"][0], "sheets are Sheet, Sheet1, Sheet2"),
    "fake.xlsx": ("text", "not a readable xlsx"),
    "fake.parquet": ("text", "not a readable parquet"),
    "a.docx": ("text", "does not end in"),
    "huge.jsonl": (lambda: GOOD + "x" * 2**25, "line 2: the row is larger than the limit"),
    "huge.json": (lambda: '[{"text": "' + "x" * 2**25, "line 1: the row is larger than the limit"),
    "damaged.parquet": (past_its_dictionary, "an entry that its dictionary lacks"),
    "huge.parquet": (lambda: parquet([{"text": "x" * (2**24 + 1)}]), "larger than the limit"),
    "deep.json": ("[" * 100_000, "limit of 64 levels"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b"\n" * 2**24) * 100, "expands past the limit"),
    "bomb.xlsx": (zip_bomb, "expands past the limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_are_quick_and_name_the_file_and_the_cause(shop, name):
    content, message = REFUSED[name]
    path, started = shop.write(content() if callable(content) else content, name), time.process_time()
    with pytest.raises(BadInput, match=message) as refusal:
        shop.prepare(path)
    assert name in str(refusal.value)
    assert time.process_time() - started < 5


def test_an_array_longer_than_the_readers_buffer():
    rows = numbered(40_000)
    assert list(read_json(io.StringIO(json.dumps(rows, indent=1)))) == [(2 + 4 * i, row) for i, row in enumerate(rows)]


cells = st.text('ab,;|\t"\n []{}\\', min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from([None, 0, 2])
)
def test_any_cells_come_back_as_written(pairs, delimiter, indent):
    rows = [dict(zip(HEADER, pair, strict=True)) for pair in pairs]
    text = io.StringIO(table([HEADER, *pairs], delimiter=delimiter))
    assert [item.value for item in read_delimited(text, set(HEADER)) if isinstance(item, Record)] == rows
    assert [record.value for record in read_json(io.StringIO(json.dumps(rows, indent=indent)))] == rows


PUBLIC = {
    "gsm8k.train.jsonl": ("question/answer", 2000),
    "gsm8k.test.jsonl": ("question/answer", 300),
    "multi30k.train.jsonl": ("translation", 5000),
    "multi30k.val.jsonl": ("translation", 500),
    "preference_pairs.jsonl": ("preference", 280),
    "tool_calls.jsonl": ("sharegpt", 150),
    "alpaca.json": ("alpaca", 500),
}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public samples are not beside the checkout")
@pytest.mark.parametrize("name", PUBLIC)
def test_public_data_needs_no_column_mapping(shop, name):
    layout, count = PUBLIC[name]
    source = {"languages": ["en", "fr"]} if layout == "translation" else {}
    audit = shop.prepare(str(SHARED / name), source, chat_template=WITH_TOOLS, max_length=32_768).audit["train"]
    assert (audit["sources"][0]["layouts"], audit["rows_used"], audit["dropped"]) == ({layout: count}, count, {})
