import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.tpu_engine.data.workshop import numbered
from tpu_engine.data.encoding import example_types
from tpu_engine.data.preparation import pin_data
from tpu_engine.errors import BadInput


def test_folders_and_globs_are_read_in_order_without_other_splits(shop):
    shop.write(numbered(4, 2), "in/train-1.jsonl")
    shop.write(numbered(2), "in/train-0.jsonl")
    shop.write(numbered(9, 6), "in/test.jsonl")
    for name in ("README.txt", ".hidden.jsonl", "picture.png"):
        shop.write("not data", f"in/{name}")
    folder, expected = str(shop.folder / "in"), shop.prepare(numbered(4)).train_digest
    assert shop.prepare(f"{shop.folder}/**/train-*").train_digest == expected
    both = shop.prepare(folder, eval=folder)
    assert (both.train_digest, both.audit["eval"]["rows_read"]) == (expected, 3)
    assert "test.jsonl is of another split" in both.audit["train"]["sources"][0]["notes"][0]["note"]
    assert shop.prepare(shop.write(numbered(4), "a [1].jsonl")).train_digest == expected


@pytest.mark.parametrize(
    ("split", "first", "end"), [("train[:90%]", 0, 18), ("train[90%:]", 18, 20), ("[2:-15]", 2, 5)]
)
def test_a_file_can_be_sliced(shop, split, first, end):
    assert shop.prepare(numbered(20), {"split": split}).train_digest == shop.prepare(numbered(end, first)).train_digest


def test_save_to_disk_folders(shop):
    import datasets

    splits = {"train": datasets.Dataset.from_list(numbered(6)), "validation": datasets.Dataset.from_list(numbered(2))}
    datasets.DatasetDict(splits).save_to_disk(folder := str(shop.folder / "saved"), num_shards={"train": 2})
    found = shop.prepare(folder, eval=folder)
    assert found.train_digest == shop.prepare(f"{folder}/train").train_digest == shop.prepare(numbered(6)).train_digest
    assert found.audit["eval"]["rows_read"] == 2
    with pytest.raises(BadInput, match="the splits are train, validation"):
        shop.prepare(folder, {"split": "test"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"source": "missing.jsonl"}, "data.train.0: no data file at missing.jsonl"),
        ({"source": "./missing/*.csv"}, "no data file"),
        ({"source": "s3://bucket/a.csv"}, "gs://"),
        ({"split": "test"}, "has no split 'test'"),
        ({"split": "train[half]"}, "write a name or a slice"),
        ({"revision": "main"}, "revision applies to Hub data sets"),
        ({"config": "main"}, "config applies to"),
    ],
)
def test_pinning_refuses_what_is_not_there(shop, source, message):
    with pytest.raises(BadInput, match=message):
        pin_data(shop.recipe(numbered(1), source), example_types.SINGLE)


COMMIT = "a1" * 20
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
---"""
REPO = {
    "README.md": CARD,
    "a.jsonl": "\n".join(map(json.dumps, numbered(10))),
    "b.jsonl": "\n".join(map(json.dumps, numbered(13, 10))),
}


class Hub(BaseHTTPRequestHandler):
    """The routes by which `datasets` reads the one data set, owner/set."""

    def do_GET(self):
        path, body = urlsplit(self.path).path, None
        tree = [{"type": "file", "path": name, "size": len(text), "oid": COMMIT} for name, text in REPO.items()]
        if path.startswith(f"/datasets/owner/set/resolve/{COMMIT}/"):
            body = REPO.get(path.rsplit("/", 1)[1])
        elif path.removesuffix(f"/revision/{COMMIT}") == "/api/datasets/owner/set":
            body = json.dumps({"id": "owner/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in REPO]})
        elif path.endswith((f"owner/set/tree/{COMMIT}", f"owner/set/paths-info/{COMMIT}")):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.dumps(tree)
        content = (body or "").encode()
        self.send_response(200 if body else 404)
        missing = "Repo" if "owner/set" not in path else "Revision" if "/revision/" in path else "Entry"
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for name, value in (headers | ({} if body else {"X-Error-Code": f"{missing}NotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


ON_THE_HUB = """
import datasets, sys
from tpu_engine import errors, recipe
from tpu_engine.data.encoding import example_types
from tpu_engine.storage import model_files
from tpu_engine.data.preparation import pin_data, prepare
datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second host, which we do not stand in for.
for text in sys.argv[1:]:
    try:
        given = pin_data(recipe.Recipe.model_validate_json(text), example_types.SINGLE)
        found = prepare(given, model_files.pin_model(given.model.source), example_types.SINGLE)
        print(given.data.train[0].revision, found.train_digest, found.audit["eval"]["rows_read"])
    except errors.BadInput as error:
        print(repr(error))
"""


def test_a_hub_data_set_is_pinned_configured_and_sliced(shop):
    good = {"source": "owner/set", "config": "main"}
    changes = [{"split": "train[:50%]"}, {"source": "owner/other"}, {"revision": "v9"}, {"config": "x"}, {"split": "y"}]
    recipes = [shop.recipe([good | change], eval=[good]).model_dump_json() for change in changes]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_HUB_CACHE")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(shop.folder / "hf")}
        env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}  # Read at import, hence the child process.
        output = subprocess.check_output([sys.executable, "-c", ON_THE_HUB, *recipes], env=env, text=True)
        server.shutdown()
    read, no_repo, no_revision, no_config, no_split = output.splitlines()
    assert read == f"{COMMIT} {shop.prepare(numbered(5)).train_digest} 3"
    assert "neither a file, a folder nor a Hub data set" in no_repo and "has no revision v9" in no_revision
    assert "main" in no_config and "train" in no_split.partition("cannot be loaded")[2]
