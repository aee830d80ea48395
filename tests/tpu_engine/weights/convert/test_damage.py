"""A converted model is of the source that was pinned, and is not used once it has been damaged."""

import os
import shutil

import jax
import numpy as np
import pytest

from tasks.checks.pinning import pin_recipe
from tests import tiny
from tests.tpu_engine.weights.convert.test_convert import assert_holds
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods import reference
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import store
from tpu_engine.weights.convert.converted_arrays import ArrayPiece
from tpu_engine.weights.loading import abstract, restore_converted
from tpu_engine.worker import handlers

PIECE = "weights/embed.weight/c.0.0"


def conversion(folder, **sections):
    return pin_recipe(load_recipe(tiny.write_project(folder, **sections))).conversions()[0]


def zero_bytes(uri):
    """Near the file's end, with its size kept."""
    content = store.read_bytes(uri)
    store.write_bytes(uri, content[:-80] + bytes(64) + content[-16:])


@pytest.mark.parametrize("name", [PIECE, "source/tokenizer.json"])
@pytest.mark.parametrize("always_read", [0, 2**20])
def test_zeroed_bytes_are_converted_again(tmp_path, monkeypatch, name, always_read):
    monkeypatch.setattr(store, "ALWAYS_READ_BYTES", always_read, raising=False)
    handlers.run(job := conversion(tmp_path))
    whole = store.read_bytes(uri := f"{job.converted}/{name}")
    before = os.stat(uri)
    zero_bytes(uri)
    os.utime(uri, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not job.finished()
    handlers.run(job)
    assert job.finished() and store.read_bytes(uri) == whole


def test_a_bucket_is_checked_by_its_listing_also_after_a_copy(tmp_path, gcs, gcs_server):
    handlers.run(job := conversion(tmp_path))
    store.filesystem(gcs).put(job.converted, f"{gcs}/copy", recursive=True)
    copied = job.model_copy(update={"converted": f"{gcs}/copy"})
    gcs_server.mend()
    assert copied.finished()
    assert gcs_server.traffic("orchestrator").requests <= 4
    zero_bytes(f"{gcs}/copy/{PIECE}")
    assert not copied.finished()


def test_untouched_files_are_not_read_and_a_moved_store_stays_good(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ALWAYS_READ_BYTES", 0)
    handlers.run(job := conversion(tmp_path))
    shutil.copytree(job.converted, tmp_path / "copy")
    assert job.model_copy(update={"converted": str(tmp_path / "copy")}).finished()
    monkeypatch.setattr(store, "file_crc32c", None)
    assert job.finished()


def test_a_piece_that_was_damaged_before_its_checksum_was_taken_is_not_loaded(tmp_path, monkeypatch):
    def write_badly(piece, folder, write=ArrayPiece.write):
        write(piece, folder)
        if piece.array.name == "embed.weight":
            zero_bytes(f"{folder}/{piece.path}")

    with monkeypatch.context() as patch:
        patch.setattr(ArrayPiece, "write", write_badly)
        handlers.run(job := conversion(tmp_path))
    mesh = make_mesh({"dp": 1, "fsdp": 1, "tp": 1, "sp": 1}, jax.devices()[:1])
    like = {"embed.weight": abstract(Spec((264, 32), ("vocab", "embed")), mesh, "float32")}
    with pytest.raises(PodtuneError, match=r"is damaged\. Running the recipe again converts it anew"):
        restore_converted(f"{job.converted}/weights", like)
    handlers.run(job)
    assert_holds(job.converted, tmp_path / "model")


def test_a_source_that_changed_since_it_was_pinned_is_not_converted(tmp_path):
    job = conversion(tmp_path)
    tiny.write_model(tmp_path / "model", seed=1)
    with pytest.raises(BadInput, match="model changed after this run began"):
        handlers.run(job)
    assert not job.finished()
    tiny.write_model(tmp_path / "model")  # The pinned content, written anew.
    handlers.run(job)
    assert_holds(job.converted, tmp_path / "model")


def test_nothing_is_kept_of_a_source_that_changed_meanwhile(tmp_path, monkeypatch):
    def change_and_write(piece, folder, write=ArrayPiece.write):
        os.replace(tiny.write_model(tmp_path / piece.array.name, seed=1) / "model.safetensors", weights)
        write(piece, folder)

    job, weights = conversion(tmp_path), tmp_path / "model/model.safetensors"
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="changed after this run began"):
        patch.setattr(ArrayPiece, "write", change_and_write)
        handlers.run(job)
    tiny.write_model(tmp_path / "model")
    handlers.run(job)
    assert_holds(job.converted, tmp_path / "model")


def test_a_references_damaged_scores_are_not_read(tmp_path):
    reference._write_scores(path := str(tmp_path / "scores"), np.ones((2, 8, 8), np.float32))
    assert reference._read_scores(path).sum() == 128
    content = store.read_bytes(path)
    store.write_bytes(path, content[:300] + bytes(64) + content[364:])
    assert reference._read_scores(path) is None
