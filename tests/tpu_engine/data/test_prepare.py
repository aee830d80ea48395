import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pydantic import TypeAdapter
from rich.console import Console

from tasks.reporting import audit_report
from tests.tpu_engine.data.workshop import PLAIN, examples, numbered, runs
from tpu_engine.data.audit.records import Audit
from tpu_engine.data.packed import holdout, packing
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.data import Holdout
from tpu_engine.storage import store

quick = settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def answers(shop, uri):
    return sorted(runs(shop.tokenizer, example)[0] for example in examples(uri))


def test_packed_rows_hold_the_same_examples(shop):
    loose, packed = (
        shop.prepare(numbered(300), top={"train": {"batch_size": 16}}, packing=on, max_length=256)
        for on in (False, True)
    )
    assert answers(shop, packed.train) == answers(shop, loose.train)
    assert loose.train_rows == 300 and packed.audit["train"]["fill"] > 0.95
    for example in examples(packed.train):
        assert example["positions"].tolist() == list(range(len(example["ids"])))
        assert not example["supervised"][0] and not example["branches"].any()

    rows = Rows(packed.train)
    batch = rows.take([*range(len(rows)), -1], 260)
    assert {name: str(column.dtype) for name, column in batch.items()} == {
        **dict.fromkeys(["ids", "positions", "segments", "branches"], "int32"),
        "supervised": "bool",
    }
    assert not any(column[-1].any() or column[:, rows.width :].any() for column in batch.values())
    audit = packed.audit["train"]
    assert (audit["tokens"], audit["supervised_tokens"]) == ((batch["segments"] > 0).sum(), batch["supervised"].sum())
    assert audit["examples_per_step"] == round(300 / -(-len(rows) // 16), 1)
    assert sum(entry["rows"] for entry in audit["lengths"]["histogram"]) == 300


@quick
@given(st.lists(st.integers(1, 50), min_size=1, max_size=200), st.integers(0, 9))
def test_packing_places_each_example_once_within_capacity(monkeypatch, lengths, seed):
    monkeypatch.setattr(packing, "WINDOW", 64)
    order, sizes = packing.pack(np.array(lengths), 50, seed)
    assert sorted(order) == list(range(len(lengths))) and sizes.sum() == len(lengths) and sizes.min() > 0
    filled = np.add.reduceat(np.array(lengths)[order], np.cumsum(sizes) - sizes)
    assert filled.max() <= 50
    assert (filled <= 25).sum() <= -(-len(lengths) // 64)  # Two half-empty rows of a window would have been one.


def test_the_cache_follows_content_and_settings(shop):
    rows = numbered(20)
    first = shop.prepare(rows, packing=True)
    moved = shop.prepare(path := shop.write(rows, "elsewhere.jsonl"), packing=True, top={"train": {"batch_size": 2}})
    assert (first.cached, moved.cached, moved.train) == (False, True, first.train)
    assert moved.audit["train"]["samples"][0]["file"] == moved.audit["train"]["sources"][0]["source"] == path

    for change in ({"max_length": 64}, {"top": {"seed": 1}}, {"chat_template": "x" + PLAIN}):
        assert shop.prepare(rows, packing=True, **change).train_digest != first.train_digest
    assert shop.prepare(rows[1:], packing=True).train_digest != first.train_digest
    with_eval = shop.prepare(rows, packing=True, eval=shop.write(numbered(3), "eval.jsonl"))
    assert (with_eval.cached, with_eval.train_digest) == (False, first.train_digest)

    os.remove(f"{first.train}/tokens.npy")
    with pytest.raises(PodtuneError, match="incomplete"):
        Rows(first.train)
    assert shop.prepare(rows, packing=True) == first


@pytest.mark.parametrize("has_day", [True, False])
def test_data_of_an_earlier_revision_is_made_again_with_its_first_date(shop, has_day):
    dated = "{{ strftime_now('%Y') }}" + PLAIN
    path = Path(shop.prepare(numbered(3), chat_template=dated).train).with_name("manifest.json")
    manifest = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("revision", "day")}
    path.write_text(json.dumps(manifest | ({"day": "2024-06-01"} if has_day else {})))
    if not has_day:
        os.utime(path, (datetime(2024, 6, 1).timestamp(),) * 2)
    assert not shop.prepare(numbered(3), chat_template=dated).cached
    assert shop.texts(numbered(3), chat_template=dated)[0].startswith("2024")


def test_unshuffled_rows_keep_their_order_unless_packing_is_asked_for(shop):
    unshuffled = {"train": {"shuffle": False}}
    assert shop.texts(numbered(40), packing="auto") != shop.texts(numbered(40))
    assert shop.texts(numbered(40), top=unshuffled, packing="auto") == shop.texts(numbered(40))
    assert shop.prepare(numbered(40), top=unshuffled, packing=True).train_rows == 1


def test_a_cache_hit_imports_nothing_heavy(shop):
    shop.prepare(numbered(3))
    code = """if True:
        import sys
        from tasks.reporting import audit_report
        from tpu_engine import recipe
        from tpu_engine.data import preparation, rows
        from tpu_engine.data.encoding import example_types
        from tpu_engine.storage import model_files
        given = preparation.pin_data(recipe.Recipe.model_validate_json(sys.argv[1]), example_types.SINGLE)
        found = preparation.prepare(given, model_files.pin_model(given.model.source), example_types.SINGLE)
        heavy = {"transformers", "datasets", "jax", "prefect"} & set(sys.modules)
        print(found.cached, len(rows.Rows(found.train)), heavy)
    """
    command = [sys.executable, "-c", code, shop.recipe(numbered(3)).model_dump_json()]
    assert subprocess.check_output(command, text=True) == "True 3 set()\n"


def test_the_audit_is_what_its_types_say(shop):
    path = shop.write("prompt;completion\n" + "".join(f"q{i};a\n" for i in range(40)) + "q0;a\nq;\n", "a.csv")
    audit = shop.prepare(path, eval=None).audit
    assert audit["train"]["dropped_rows"] and audit["train"]["sources"][0]["notes"] and audit["eval"]
    assert TypeAdapter(Audit).validate_python(audit, strict=True) == audit  # It would leave out an unknown key.


def test_two_runs_at_once_prepare_once(shop):
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(shop.prepare, [shop.write(numbered(1200))] * 2))
    assert sorted(result.cached for result in results) == [False, True]
    assert len(Rows(results[0].train)) == 1200


def test_sources_and_store_on_gcs(shop, gcs):
    for name, rows in (("a", numbered(2)), ("b", numbered(5, 2))):
        store.write_bytes(f"{gcs}/in/{name}.jsonl", store.read_bytes(shop.write(rows)))
    local = shop.prepare(numbered(5))
    by_glob, by_folder = (shop.prepare(f"{gcs}/{path}", top={"store": gcs}) for path in ("in/*.jsonl", "in"))
    assert by_glob.train.startswith(gcs) and by_folder.cached
    assert by_glob.train_digest == local.train_digest and answers(shop, by_glob.train) == answers(shop, local.train)
    with pytest.raises(BadInput, match="no data file"):
        shop.prepare(f"{gcs}/in/c.jsonl")


def test_a_held_out_row_keeps_its_side_as_data_grows(shop):
    small, large = (shop.prepare(numbered(count)[::-1], eval=None) for count in (200, 600))
    assert 15 < large.audit["eval"]["rows_used"] < 45
    assert large.audit["train"]["rows_read"] + large.audit["eval"]["rows_read"] == 600
    assert set(answers(shop, small.eval)) < set(answers(shop, large.eval))
    assert set(answers(shop, small.train)) < set(answers(shop, large.train))
    assert answers(shop, shop.prepare(numbered(200), eval=None, top={"seed": 1}).eval) != answers(shop, small.eval)
    assert shop.prepare(numbered(200), eval=None, holdout={"share": 0.5, "max_rows": 7}).audit["eval"]["rows_used"] == 7


@quick
@given(st.lists(st.integers(0, 2**64 - 1), min_size=3, max_size=60, unique=True), st.integers(2, 60))
def test_a_row_that_was_trained_on_is_never_held_out_later(keys, count):
    before, after = (holdout.hold_out(np.array(k, np.uint64), Holdout(max_rows=3), 0) for k in (keys[:count], keys))
    assert 1 <= after.sum() <= 3 and not before.all()
    was_small = before.sum() < 3 and count < len(keys)  # Then the highest draw may have been kept back for training.
    assert (after[:count] & ~before).sum() <= was_small


def test_tiny_data_trains_and_sides_can_be_absent(shop):
    assert [shop.prepare(numbered(n), eval=None).train_rows for n in (1, 2, 3)] == [1, 1, 2]
    assert shop.prepare(numbered(1), eval=None).eval is None and shop.prepare(numbered(9)).eval is None
    only_eval = shop.prepare([], eval=shop.write(numbered(4)))
    assert (only_eval.train, only_eval.train_rows, len(Rows(only_eval.eval))) == (None, 0, 4)
    assert "eval" in audit_report.markdown(only_eval.audit)
    with pytest.raises(BadInput, match=r"data\.train is empty"):
        shop.prepare([])


def test_sources_concatenate_or_mix_by_weight(shop):
    large, small = shop.write(numbered(30), "a.jsonl"), shop.write(numbered(34, 30), "b.jsonl")
    assert shop.prepare([{"source": large}, {"source": small}]).train_digest == shop.prepare(numbered(34)).train_digest
    mixed = shop.prepare([{"source": large, "weight": 0.75}, {"source": small, "weight": 0.25}])
    assert [source["examples"] for source in mixed.audit["train"]["sources"]] == [30, 10]
    assert sorted(np.unique(answers(shop, mixed.train), return_counts=True)[1]) == [1] * 30 + [2, 2, 3, 3]
    with pytest.raises(BadInput, match=r"data\.train\.1\.weight would repeat"):
        shop.prepare([{"source": large}, {"source": small, "weight": 1e6}])


def test_copies_are_reported_and_removed_only_on_request(shop):
    rows, held = numbered(6) + numbered(2), shop.write(numbered(8, 5), "eval.jsonl")
    kept = shop.prepare(rows, eval=held).audit["train"]
    assert (kept["rows_used"], kept["duplicates"], kept["overlap"], kept["dropped"]) == (8, 2, 1, {})
    assert [row["line"] for row in kept["duplicates_rows"] + kept["overlap_rows"]] == [7, 8, 6]
    removed = shop.prepare(rows, eval=held, remove_duplicates=True, remove_overlap=True)
    assert removed.audit["train"]["dropped"] == {"duplicate": 2, "in_eval": 1}
    assert removed.train_digest == shop.prepare(numbered(5)).train_digest
    with pytest.raises(BadInput, match="leaves nothing to train on"):
        shop.prepare(held, eval=held, remove_overlap=True)


def test_past_the_threshold_of_bad_rows_it_stops(shop):
    rows = numbered(80) + [{"text": ""}] * 20
    with pytest.raises(BadInput, match=r"(?s)20 of its 100 rows.*max_dropped allows 10.*0\.2.*rows.jsonl, line 81"):
        shop.prepare(rows)
    assert shop.prepare(rows, max_dropped=0.2).train_rows == shop.prepare(rows[:88]).train_rows == 80
    with pytest.raises(BadInput, match="allows 0"):
        shop.prepare(rows[:81], max_dropped=0)


words = st.sampled_from(
    ["", "a", "so " * 40, "user", "assistant", "<end>", "\ufdd0", "\ud800", "\n\nHuman: a\n\nAssistant:"]
)
names = st.sampled_from(["role", "content", "tool_calls", "name", "function", "text", "weight", "from"])
values = st.recursive(
    words | st.none() | st.integers(0, 1), lambda v: st.lists(v, max_size=2) | st.dictionaries(names, v)
)
turns = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "gpt"]), "content": words}), max_size=3
)
shapes = [
    ("text",),
    ("messages",),
    ("prompt", "completion", "input"),
    ("prompt", "chosen", "rejected"),
    ("chosen", "rejected"),
]
any_row = st.sampled_from(shapes).flatmap(
    lambda keys: st.fixed_dictionaries(dict.fromkeys(keys, words | turns | values))
)


@quick
@given(
    st.lists(any_row.map(json.dumps) | st.text('{}[]",a1', min_size=1), max_size=20),
    st.sampled_from(["sft", "dpo"]),
    st.booleans(),
)
def test_rows_read_are_rows_used_plus_rows_dropped(shop, lines, method, removes):
    path = shop.write("\n".join(['{"prompt": "a", "chosen": "b", "rejected": "c"}', *lines]))
    options = {"max_dropped": 1, "max_length": 24, "remove_duplicates": removes, "packing": True, "eval": None}
    prepared = shop.prepare(path, top={"method": method}, **options)
    sides = {uri: prepared.audit[side] for side, uri in (("train", prepared.train), ("eval", prepared.eval)) if uri}
    assert sum(side["rows_read"] for side in sides.values()) == len(lines) + 1
    for uri, side in sides.items():
        assert side["rows_read"] == side["rows_used"] + sum(side["dropped"].values())
        assert side["rows_used"] == len(examples(uri)) == sum(e["supervised"].any() for e in examples(uri))


def test_reports_highlight_labels_and_keep_data_as_text(shop):
    hostile = "[/bold] \x1b[2J ``` <img src=x> ![a](b) | *c*"
    rows = [{"prompt": "q", "completion": hostile, hostile: 1}, {"messages": [{"role": hostile}]}, *numbered(2) * 2]
    audit = shop.prepare(rows).audit
    audit_report.show(audit, Console(file=(screen := io.StringIO()), width=300))
    for text in (screen.getvalue(), page := audit_report.markdown(audit)):
        assert "\x1b" not in text and r"⟦[/bold] \x1b[2J ```" in text
        assert "rows.jsonl, line 2" in text and "remove_duplicates" in text and "suggest 128" in text
    html = MarkdownIt("commonmark").enable("table").render(page)
    assert "<img" not in html and "<em>" not in html and html.count("&lt;img src=x&gt;") == 3
