"""With a remote target, the hosts convert and upload, and are leased only when they have work."""

from pathlib import Path

import pytest

from flows.finetune import finetune
from flows.stages import convert_flow, publish_flow
from tasks.dispatch.leases.lease import Lease
from tasks.release import catalogue
from tasks.release.promotion import promote_by_hand
from tests import tiny
from tpu_engine.errors import BadInput, Rejected
from tpu_engine.storage import store


@pytest.fixture
def leased(quick_flows, monkeypatch):
    """The stages of the jobs that went to the hosts."""
    stages, run = [], Lease.run

    def noted(lease, job, on_event):
        stages.append(job.stage)
        return run(lease, job, on_event)

    monkeypatch.setattr(Lease, "run", noted)
    return stages


@pytest.fixture
def recipe(tmp_path, gcs):
    sections = {"compute": {"target": "ssh", "hosts": ["unused"]}, "publish": {"repo": "me/bot"}, "gate": {}}
    path = tiny.write_project(tmp_path, model={"source": f"{gcs}/model"}, train={"steps": 2}, **sections)
    for file in (tmp_path / "model").iterdir():
        store.write_bytes(f"{gcs}/model/{file.name}", file.read_bytes())
    return str(path)


@pytest.mark.full
def test_hosts_convert_and_upload_what_passes_the_gate_and_nothing_twice(recipe, leased, hub):
    with pytest.raises(Rejected):
        finetune(recipe, {"gate.max": {"loss": 0.01}})
    assert leased == ["convert", "train", "export", "evaluate"] and not hub.repos

    leased.clear()
    first = finetune(recipe)
    weights = Path(first["model_dir"], "model.safetensors").read_bytes()
    assert leased == ["upload"] and hub.repos["me/bot"]["files"]["model.safetensors"] == weights

    leased.clear()
    store.remove(first["convert"]["directory"])
    assert set(finetune(recipe)["stages"].values()) == {"cached"}
    finetune(recipe, {"publish.license": "mit"})
    publish_flow(recipe, {"publish.repo": "me/other"})
    assert not leased and len(hub.repos["me/bot"]["commits"]) == 2
    assert hub.repos["me/other"]["files"]["model.safetensors"] == weights

    second = finetune(recipe, {"train.learning_rate": 0.011, "gate.champion": {"loss": 1}})
    assert leased == ["convert", "convert", "train", "export", "evaluate", "upload"]  # The base, and the champion.
    assert second["stages"]["convert"] == "ran" and len(hub.uploads) == 3

    promote_by_hand(catalogue.StoredRun(first["run_dir"]), "rollback", print)
    assert len(hub.uploads) == 3 and hub.repos["me/other"]["files"]["model.safetensors"] == weights


def test_a_damaged_source_is_refused_before_the_lease_and_convert_needs_none(recipe, leased, gcs):
    uri = f"{gcs}/model/model.safetensors"
    whole = store.read_bytes(uri)
    store.write_bytes(uri, whole[:-4])
    with pytest.raises(BadInput, match="is cut short"):
        finetune(recipe)
    store.write_bytes(uri, whole)
    assert convert_flow(recipe)["stages"] == {"convert": "ran"} and not leased
