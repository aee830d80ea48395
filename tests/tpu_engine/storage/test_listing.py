import shutil
from pathlib import Path

from tpu_engine.storage import store


def test_what_a_running_job_deletes_during_a_listing_is_left_out(tmp_path, monkeypatch):
    """A second flow of a recipe lists the checkpoints before it waits for the first."""
    for name in ("1/weights", "2.tmp/weights", "3/weights"):
        store.write_bytes(f"{tmp_path}/{name}", b"abc")
    is_file = Path.is_file

    def delete_after_looking(path):
        found = is_file(path)
        if path.parent.name == "2.tmp":
            shutil.rmtree(path.parent)
        return found

    monkeypatch.setattr(Path, "is_file", delete_after_looking)
    assert store.files(str(tmp_path)) == {"1/weights": 3, "3/weights": 3}
