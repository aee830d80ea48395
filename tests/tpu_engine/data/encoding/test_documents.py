"""Continued pretraining: files as rows, and long text in several examples."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.tpu_engine.data.workshop import examples
from tpu_engine.errors import BadInput

TEXT = "# Tides\n\nThe tide comes in.\n"


def test_each_document_is_a_row_and_every_unread_file_is_named(shop):
    for name in ("a.md", "deep/test-plan.txt", "c.pdf"):
        shop.write(TEXT, f"notes/{name}")
    folder = str(shop.folder / "notes")
    assert shop.texts(folder, {"documents": True}) == [f"<s>{TEXT}</s>"] * 2
    assert "c.pdf" in shop.prepare(folder, {"documents": True}).audit["notes"][0]
    audit = shop.prepare(folder).audit
    assert "a.md, c.pdf" in audit["notes"][0] and "documents: true" in audit["notes"][0]
    assert len(audit["train"]["sources"][0]["unread_files"]) == 2


def test_a_binary_file_among_documents_is_dropped_and_one_in_another_encoding_is_refused(shop):
    shop.write(TEXT, "code/a.py")
    shop.write(b"\xa7\r\r\n\0\0\0\0", "code/a.pyc")
    pattern = str(shop.folder / "code" / "*")
    assert shop.prepare(pattern, {"documents": True}).audit["train"]["dropped"] == {"bad_encoding": 1}
    shop.write("\n# są\n".encode("cp1250"), "code/b.py")
    with pytest.raises(BadInput, match=r"b\.py: line 2 .*`encoding`"):
        shop.prepare(pattern, {"documents": True})


def test_the_tokens_that_are_cut_are_counted(shop):
    rows = [{"text": "z" * 98}]
    audit = shop.prepare(rows, max_length=25, truncation="keep_start").audit
    assert audit["train"]["tokens_cut"] == 75
    assert "75.0%" in audit["notes"][0] and "truncation: split" in audit["notes"][0]
    assert not shop.prepare(rows, max_length=25, truncation="split").audit["notes"]
    with pytest.raises(BadInput, match="does not apply to dpo"):
        shop.prepare(rows, top={"method": "dpo"}, truncation="split")


def test_long_text_is_kept_whole_by_default_even_if_a_release_has_cut_it(shop, monkeypatch):
    rows = [{"text": "z" * 98}]
    with monkeypatch.context() as release:
        release.setattr("tpu_engine.recipe.data.Data.splits_text", False)
        release.setattr("tpu_engine.data.preparation.REVISION", 4)
        assert shop.prepare(rows, max_length=25).audit["train"]["tokens"] == 25
    audit = shop.prepare(rows, max_length=25).audit
    assert (audit["train"]["tokens"], audit["notes"]) == (100, [])


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text("ab é\n😀", min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.integers(2, 12),
    st.booleans(),
)
def test_split_keeps_every_token_of_every_document_once(shop, texts, max_length, packing):
    prepared = shop.prepare(
        [{"text": text} for text in texts], max_length=max_length, packing=packing, truncation="split"
    )
    found = examples(prepared.train)
    kept = [token for example in found for token in example["ids"].tolist()]
    expected = [token for text in texts for token in shop.tokenizer.encode(f"{text}</s>")]
    assert Counter(kept) == Counter(expected) and (packing or kept == expected)
    for example in found:
        assert len(example["ids"]) <= max_length
        assert example["supervised"].tolist() == [False] + [True] * (len(example["ids"]) - 1)
    assert prepared.audit["train"]["supervised_tokens"] == len(kept) - len(found)
