"""Processes share a conversion and an upload, and after a kill they repeat only what was in flight."""

import collections
import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from tasks.checks.hub_access import check_access
from tasks.dispatch.launch import children
from tasks.dispatch.launch.restarts import TimeLimit
from tasks.release import upload
from tests import tiny
from tests.engine import Engine
from tests.standins.hub import connect
from tests.tpu_engine.weights.convert.test_convert import assert_holds
from tests.waiting import wait_for
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages.convert import ConvertJob
from tpu_engine.protocol.stages.upload import UploadJob
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.schema import Publish
from tpu_engine.storage import store
from tpu_engine.storage.model_files import pin_model
from tpu_engine.storage.records import StageRecord
from tpu_engine.weights.convert.conversion import convert
from tpu_engine.weights.export.upload import missing_blobs, upload_blobs
from tpu_engine.weights.files.read import read_header


@pytest.fixture
def client(hub, monkeypatch, tmp_path):
    connect(monkeypatch, hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))


def run_locally(job):
    processes = children.Children()
    try:
        return processes.run(job, [], print, TimeLimit())
    finally:
        processes.dismiss()


def write_export(run_dir, count, recorded):
    """Files of random bytes, of which the first `recorded` have their SHA-256 in the record."""
    files = {f"model-{i}.safetensors": random.Random(i).randbytes(50_000 + i) for i in range(count)}
    for name, content in files.items():
        store.write_bytes(f"{run_dir}/model/{name}", content)
    sha256 = {f"model/{name}": hashlib.sha256(files[name]).hexdigest() for name in list(files)[:recorded]}
    record = StageRecord(inputs="", result={}, outputs={"model": store.files(f"{run_dir}/model")}, sha256=sha256)
    return files, upload.contents_of(run_dir, run_dir, record)


def run_and_kill(job, when):
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(run_locally, job)
        try:
            wait_for(lambda: outcome.done() or when(), 120)
        finally:
            for rank in list(children._running):
                rank.kill()
        with pytest.raises(HostFailure, match="was killed"):
            outcome.result()


@pytest.mark.full
def test_a_killed_conversion_repeats_the_piece_in_flight(tmp_path, hub, gcs, gcs_server):
    path = tiny.write_project(tmp_path, model={"source": "me/base"}, compute={"processes": 2, "platform": "cpu"})
    source = tiny.write_model(tmp_path / "large", hidden_size=256, intermediate_size=2048)
    hub.add_model("me/base", source)
    job = ConvertJob(recipe=load_recipe(path), converted=f"{gcs}/converted")

    def pieces():
        return [name for name in store.files(f"{job.converted}/weights") if "/c." in name]

    gcs_server.hold = lambda write: "layers.up.weight/c.1.1.0" in write
    run_and_kill(job, lambda: gcs_server.held and len(pieces()) == 19)
    gcs_server.hold = lambda write: False
    run_locally(children.with_compute(job, job.recipe.compute.model_copy(update={"processes": 1})))

    sent = [each.name for each in gcs_server.transfers["orchestrator"] if each.written and "/c." in each.name]
    repeated = [name.rpartition("weights/")[2] for name, count in collections.Counter(sent).items() if count > 1]
    assert repeated == ["layers.up.weight/c.1.1.0"]
    assert hub.traffic["orchestrator"].downloaded < 1.1 * (source / "model.safetensors").stat().st_size
    assert_holds(job.converted, source)


def test_the_hub_is_not_asked_again_for_a_pinned_commit(tmp_path, hub, client):
    hub.add_model("me/base", tiny.write_model(tmp_path / "model"))
    pinned = pin_model("me/base")
    asked = hub.traffic["orchestrator"].requests
    assert pin_model("me/base", pinned.revision) == pinned and hub.traffic["orchestrator"].requests == asked
    hub.repos["me/base"]["files"]["NOTICE"] = b""
    assert "NOTICE" in pin_model("me/base").names


@pytest.mark.full
def test_a_killed_upload_repeats_the_file_in_flight(tmp_path, hub, client, gcs, gcs_server):
    recipe = load_recipe(tiny.write_project(tmp_path, compute={"processes": 2, "platform": "cpu"}))
    files, contents = write_export(gcs, count=6, recorded=3)
    repo = upload.open_repository(Publish(repo="me/bot"))
    job = UploadJob(recipe=recipe, repo=repo.id, blobs=contents.weights)

    hub.hold = lambda oid: oid == hashlib.sha256(files["model-4.safetensors"]).hexdigest()
    run_and_kill(job, lambda: hub.held and len(store.files(f"{gcs}/uploaded")) == 5)
    wait_for(lambda: not hub.held)
    hub.hold = lambda oid: False
    gcs_server.mend()
    run_locally(job)
    upload.commit(repo, contents, "A card", "0")

    assert len(hub.uploads) == 6 and hub.repos["me/bot"]["files"] == files | {"README.md": b"A card"}
    read = {each.name.rpartition("/")[2] for each in gcs_server.transfers["orchestrator"]}
    assert read & files.keys() == {"model-4.safetensors"}
    assert gcs_server.traffic("orchestrator", ".safetensors").read < 1.1 * len(files["model-4.safetensors"])


@pytest.mark.full
@pytest.mark.parametrize(("stage", "slow"), [("convert", "/c."), ("export", "/model/model-")])
def test_a_stage_that_is_slower_than_max_silence_completes(tmp_path, gcs, gcs_server, stage, slow):
    compute = {"platform": "cpu", "max_silence": 30}
    path = tiny.write_project(tmp_path, store=gcs, compute=compute, train={"steps": 1}, export={"shard_gb": 1e-6})
    engine, turn, waited = Engine(path), threading.Lock(), []
    if stage == "export":
        engine.run("train")
        job = engine.job("export")
    else:
        store.remove(engine.converted)
        job = ConvertJob(recipe=engine.recipe, converted=engine.converted)

    def one_at_a_time(write):
        if slow in write and "exporting" not in write:
            with turn:
                if sum(waited) <= 30:
                    time.sleep(4)
                    waited.append(4)
        return False

    gcs_server.hold = one_at_a_time
    run_locally(job)
    assert sum(waited) > 30
    if stage == "export":
        assert job.finished()
    else:
        assert_holds(engine.converted, tmp_path / "model")


@pytest.mark.parametrize("through_xet", [True, False])
def test_an_upload_reads_each_byte_once_and_reports_progress(hub, client, gcs, gcs_server, monkeypatch, through_xet):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not through_xet)
    monkeypatch.setattr("tpu_engine.weights.export.upload.BLOCK_BYTES", 17_000)
    hub.part_bytes = 12_000
    files, contents = write_export(gcs, count=2, recorded=2)
    repo, events, size = upload.open_repository(Publish(repo="me/bot")), [], sum(map(len, files.values()))
    with reporting_progress(events.append):
        upload_blobs(repo.id, contents.weights)
    upload.commit(repo, contents, "A card", "0")
    assert hub.repos["me/bot"]["files"] == files | {"README.md": b"A card"}
    assert bool(hub.xorbs) == through_xet
    assert events[0].done == 0 and events[-1].done == events[-1].total == size
    assert gcs_server.traffic("orchestrator", ".safetensors").read < 1.1 * size

    hub.token = "revoked"
    with pytest.raises(BadInput, match="the Hub refuses me/bot"):
        upload_blobs(repo.id, contents.weights)


def test_a_conversion_asks_the_hub_for_each_file_and_not_for_each_tensor(tmp_path, hub, client, gcs):
    source = tiny.write_model(tmp_path / "model")
    hub.add_model("me/base", source)
    model = pin_model("me/base")
    for name in model.side_files():
        model.uri(name)
    before = hub.traffic["orchestrator"].resolved
    convert(model, gcs)
    assert hub.traffic["orchestrator"].resolved - before == 1
    assert_holds(gcs, source)


def test_an_expired_address_is_renewed_once_for_all_threads(tmp_path, hub, client):
    source = tiny.write_model(tmp_path / "model")
    hub.add_model("me/base", source)
    tensors = read_header(hf_hub_url("me/base", "model.safetensors"))
    hub.signature = "second"
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda tensor: tensor.read().tobytes(), tensors.values()))
    assert found == [tensor.read().tobytes() for tensor in read_header(f"{source}/model.safetensors").values()]
    assert hub.traffic["orchestrator"].resolved == 2


def test_every_request_waits_out_the_hubs_limit(tmp_path, hub, client, monkeypatch):
    hub.add_model("me/base", tiny.write_model(tmp_path / "model"))
    files, contents = write_export(str(tmp_path / "run"), count=1, recorded=1)
    requests, waits = [], []

    def refuse_first_tries(request):
        if "xet-write-token" in request:  # hf_xet repeats this one after a real pause of its own.
            return False
        requests.append(request)
        return len(requests) % 2 == 1

    hub.is_over_limit = refuse_first_tries
    monkeypatch.setattr("tests.standins.hub.RESET_SECONDS", 299)
    for module in ("huggingface_hub.utils._http", "tpu_engine.storage.hub"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=waits.append))
    assert read_header(replace(pin_model("me/base"), by_ranges=True).uri("model.safetensors"))
    repo = upload.open_repository(Publish(repo="me/bot"))
    check_access(Publish(repo="me/bot"))
    upload_blobs(repo.id, contents.weights)
    upload.tag(upload.commit(repo, contents, "A card", "0"), "v1")
    assert hub.repos["me/bot"]["files"] == files | {"README.md": b"A card"} and "v1" in hub.repos["me/bot"]["tags"]
    assert requests[::2] == requests[1::2] and waits == [300] * (len(requests) // 2)

    hub.is_over_limit = lambda request: True
    with pytest.raises(HfHubHTTPError, match="429"):
        pin_model("me/base")


def test_what_xet_has_is_not_sent_again_unless_the_hub_has_dropped_it(tmp_path, hub, client):
    run_dir = str(tmp_path / "run")
    files, contents = write_export(run_dir, count=2, recorded=1)
    repo = upload.open_repository(Publish(repo="me/bot"))
    other = upload.open_repository(Publish(repo="me/other"))
    upload_blobs(repo.id, contents.weights)
    assert missing_blobs(repo.id, contents.weights) == []
    assert missing_blobs(other.id, contents.weights) == contents.weights

    hub.repos["me/bot"]["in_xet"].clear()
    with pytest.raises(BadInput, match=r"(?s)was not uploaded.*publishing again uploads them anew"):
        upload.commit(repo, contents, "A card", "0")
    upload_blobs(repo.id, contents.weights)
    upload.commit(repo, contents, "A card", "0")
    assert hub.repos["me/bot"]["files"] == files | {"README.md": b"A card"} and len(hub.uploads) == 4
    assert missing_blobs(repo.id, contents.weights) == [] and not store.exists(f"{run_dir}/uploaded")


def test_a_large_side_file_goes_through_xet_and_an_empty_one_is_kept(tmp_path, hub, client):
    side_files = {"tokenizer.json": b"0123456789" * 1_000_001, "NOTICE": b""}
    for name, content in side_files.items():
        (tmp_path / name).write_bytes(content)
    contents = upload.Contents([], {name: str(tmp_path / name) for name in side_files})
    upload.commit(upload.open_repository(Publish(repo="me/bot")), contents, "A card", "0")
    assert hub.repos["me/bot"]["files"] == side_files | {"README.md": b"A card"} and len(hub.uploads) == 1


def test_a_full_account_is_refused_by_name_and_not_tried_again(tmp_path, hub, client, capfd):
    _, contents = write_export(str(tmp_path / "run"), count=1, recorded=1)
    repo = upload.open_repository(Publish(repo="me/bot"))
    hub.is_full = True
    with pytest.raises(BadInput, match="the Hub refuses me/bot: Private repository storage limit reached"):
        upload_blobs(repo.id, contents.weights)
    assert capfd.readouterr().err == ""  # The library's own progress bars would fill a host's log.
