import json
from pathlib import Path

import pytest

from tasks.release import upload
from tests import tiny
from tests.engine import Engine
from tests.standins.hub import connect
from tpu_engine.recipe.schema import Model, Publish
from tpu_engine.storage import exports
from tpu_engine.weights.convert.model_source import pin_source
from tpu_engine.weights.export.upload import upload_blobs


@pytest.mark.full
def test_no_path_reaches_the_hub_and_the_stored_adapter_finds_its_base(tmp_path, hub, monkeypatch):
    connect(monkeypatch, hub.url)
    recipe = tiny.write_project(tmp_path, model={"lora": {"rank": 4}}, train={"steps": 1})
    base = tiny.write_model(
        tmp_path / "model", _name_or_path="gs://private-bucket/base", notes={"_name_or_path": "a/b"}
    )
    tokenizer = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"special_tokens_map_file": f"{base}/map.json"}))
    (engine := Engine(recipe)).run("train", "export")

    contents = upload.contents_of(engine.dir, *exports.verified_export(engine.dir))
    repo = upload.open_repository(Publish(repo="me/bot"))
    upload_blobs(repo.id, contents.weights)
    upload.commit(repo, contents, "A card.", "0")

    files = hub.repos["me/bot"]["files"]
    for private in (tmp_path.name, "private-bucket"):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert json.loads(files["adapter/adapter_config.json"])["base_model_name_or_path"] is None
    assert json.loads(files["config.json"])["notes"] == {"_name_or_path": "a/b"}
    assert json.loads(files["tokenizer_config.json"]) == tokenizer
    assert files["generation_config.json"] == Path(engine.dir, "model/generation_config.json").read_bytes()
    assert pin_source(Model(source=f"{engine.dir}/adapter")).source == str(base)
