import pytest

from tasks.release import catalogue
from tpu_engine import runs, store
from tpu_engine.errors import BadInput


def add(root, name, number, status="completed", uses=()):
    run = catalogue.StoredRun(f"{root}/runs/{name}/{number:016x}")
    store.write_json(f"{run.directory}/lineage.json", {"format": 1, "created": f"{number:04}", "uses": list(uses)})
    store.write_json(f"{run.directory}/result.json", {"format": 1, "status": status})
    runs.write_record(run.directory, "export", None, {})
    return run


@pytest.mark.parametrize("where", ["tmp_path", "gcs"])
def test_pruning_spares_champions_and_what_kept_runs_need(request, where):
    root = str(request.getfixturevalue(where))
    grandparent = add(root, "a", 1, uses=["converted/base"])
    parent = add(root, "a", 2, uses=[f"runs/{grandparent.id}/model"])
    first, before, champion = (add(root, "a", n, uses=["converted/base", f"prepared/{n}"]) for n in (3, 4, 5))
    rejected = add(root, "a", 6, "rejected", ["prepared/5", f"runs/{first.id}/model"])
    add(root, "a", 7, "stopped")
    add(root, "a", 8)
    add(root, "b", 9, uses=[f"runs/{parent.id}/model"])
    for run in (first, before, champion):
        catalogue.crown(run, "promote", None)
    assert catalogue.prunable(root, None, 1) == [first.directory, rejected.directory, f"{root}/prepared/3"]
    assert catalogue.prunable(root, "b", 1) == []
    assert runs.model_of(champion.home) == f"{champion.directory}/model"


def test_rollbacks_walk_back_along_the_champions(tmp_path):
    found = [add(tmp_path, "a", number) for number in (1, 2, 3)]
    for run in found:
        catalogue.crown(run, "promote", None)
    for expected in found[1::-1]:
        catalogue.crown(catalogue.predecessor(expected.home), "rollback", None)
        assert catalogue.find(str(tmp_path), "a") == expected
    assert catalogue.predecessor(found[0].home) is None and catalogue.was_promoted(found[2])
    with pytest.raises(BadInput, match="several runs"):
        catalogue.find(str(tmp_path), "000")
