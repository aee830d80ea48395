"""Prepared data is of the sources that its key names, and is made again once it has been damaged."""

from pathlib import Path

import pytest

from tests.tpu_engine.data.workshop import numbered
from tpu_engine.data import preparation
from tpu_engine.data.encoding import example_types
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.storage import store
from tpu_engine.storage.model_files import pin_model


def zero_bytes(uri, start=200):
    content = store.read_bytes(uri)
    store.write_bytes(uri, content[:start] + bytes(64) + content[start + 64 :])
    return content


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_zeroed_tokens_are_prepared_again(shop, gcs, where):
    top = {"store": gcs} if where == "bucket" else {}
    first = shop.prepare(numbered(9), top=top)
    whole = zero_bytes(f"{first.train}/tokens.npy")
    with pytest.raises(PodtuneError, match="damaged"):
        Rows(first.train)
    assert not shop.prepare(numbered(9), top=top).cached
    assert store.read_bytes(f"{first.train}/tokens.npy") == whole


def test_a_damaged_download_is_fetched_again(gcs):
    store.write_bytes(f"{gcs}/tokens", b"7" * 300)
    zero_bytes(str(store.local_file(f"{gcs}/tokens")))
    assert store.local_file(f"{gcs}/tokens").read_bytes() == b"7" * 300


def test_data_that_changes_as_it_is_read_is_not_kept_under_its_old_key(shop, monkeypatch):
    def change_and_build(*arguments, build=preparation.build):
        shop.write(numbered(5), "rows.jsonl")
        return build(*arguments)

    with monkeypatch.context() as patch, pytest.raises(BadInput, match="changed after this run began"):
        patch.setattr(preparation, "build", change_and_build)
        shop.prepare(shop.write(numbered(9), "rows.jsonl"))
    assert shop.prepare(shop.write(numbered(9), "rows.jsonl")).audit["train"]["rows_read"] == 9


def test_a_tokenizer_that_changed_since_it_was_pinned_is_refused(shop):
    recipe = shop.recipe(numbered(3))
    model = pin_model(recipe.model.source)
    settings = Path(model.source, "tokenizer_config.json")
    settings.write_text(settings.read_text() + "\n")
    with pytest.raises(BadInput, match="changed after this run began"):
        preparation.prepare(recipe, model, example_types.SINGLE)
