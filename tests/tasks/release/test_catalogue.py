from pathlib import Path

import pytest

from tasks.dispatch.leases import locks
from tasks.release import catalogue
from tasks.release.pruning import protected, prune
from tasks.reporting import warnings
from tests import tiny
from tests.engine import Engine
from tpu_engine.errors import BadInput
from tpu_engine.storage import champions, exports, records, store


def add(root, name, number, status="completed", uses=(), **result):
    run = catalogue.StoredRun(f"{root}/runs/{name}/{number:016x}")
    store.write_json(f"{run.directory}/lineage.json", {"format": 1, "created": f"{number:04}", "uses": list(uses)})
    store.write_json(f"{run.directory}/result.json", {"format": 1, "status": status, **result})
    records.remember(run.directory, "export", None, {})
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
        champions.set_champion(run.directory, "promote", None)
    assert prune(root, None, 1, True, print) == [first.directory, rejected.directory, f"{root}/prepared/3"]
    assert prune(root, "b", 1, True, print) == []
    assert exports.model_of(champion.home) == f"{champion.directory}/model"


def scored(base, tuned):
    return {"eval": {"base": base, "tuned": tuned}}


def named(run):
    """The run that this one's name stands for, as a model and in the `runs` commands."""
    root, _, name = run.home.rsplit("/", 2)
    found = catalogue.find(root, name)
    assert exports.model_of(run.home) == f"{found.directory}/model"
    return found


@pytest.mark.parametrize(
    "poor",
    [
        {"gain": -3.0},
        {"gain": 0.0},
        scored({"loss": 2.0}, {"loss": 9.0}),
        scored({"reward": 0.5}, {"reward": 0.1}),
        {"status": "outranked"},
    ],
)
def test_a_name_passes_over_a_newer_run_that_did_badly(tmp_path, poor):
    good = add(tmp_path, "a", 1, **scored({"loss": 2.0}, {"loss": 1.0}))
    newer = add(tmp_path, "a", 2, **poor)
    assert named(good) == good
    assert prune(str(tmp_path), None, 1, True, print) == [newer.directory]


def test_a_name_with_only_a_worse_run_stands_for_it(tmp_path):
    only = add(tmp_path, "a", 1, gain=-1.0)
    assert named(only) == only


def test_a_sweeps_result_decides_between_runs_that_all_say_completed(tmp_path):
    """The last release stored a sweep so, and running a loser's recipe again does too."""
    winner, *losers = (add(tmp_path, "a", number) for number in (1, 2, 3))
    ranked = [{"run_dir": f"/moved/runs/{run.id}"} for run in (winner, *losers)]
    store.write_json(f"{tmp_path}/sweeps/a/0/result.json", {"runs": [*ranked, {"run_dir": None}]})
    assert named(winner) == winner
    assert prune(str(tmp_path), None, 0, True, print) == [run.directory for run in losers]

    store.write_json(f"{tmp_path}/sweeps/a/1/result.json", {"ended": "2030", "runs": [ranked[1], ranked[0]]})
    assert named(winner) == losers[0]


def test_rollbacks_walk_back_along_the_champions(tmp_path):
    found = [add(tmp_path, "a", number) for number in (1, 2, 3)]
    for run in found:
        champions.set_champion(run.directory, "promote", None)
    for expected in found[1::-1]:
        champions.set_champion(catalogue.predecessor(expected.home).directory, "rollback", None)
        assert catalogue.find(str(tmp_path), "a") == expected
    assert catalogue.predecessor(found[0].home) is None and found[2].was_promoted
    with pytest.raises(BadInput, match="several runs"):
        catalogue.find(str(tmp_path), "000")


def test_pruning_leaves_what_is_in_use(tmp_path):
    root = str(tmp_path)
    exporting, parent, idle = (add(root, "a", n, uses=[f"converted/{n}"]) for n in (1, 2, 3))
    with (
        locks.lock_folder(exporting.directory, None),
        protected(root, f"{parent.directory}/model"),
        protected(root, f"{root}/converted/3"),
        warnings.collecting() as said,
    ):
        assert prune(root, None, 0, False, print) == [idle.directory]
    assert len(said) == 3 and catalogue.all_runs(root) == [exporting, parent]


@pytest.mark.parametrize("is_in_lineage", [True, False])
def test_pruning_spares_a_parent_that_was_named_through_a_link(tmp_path, is_in_lineage):
    recipe = tiny.write_project(tmp_path)
    parent = add(tmp_path / "store", "parent", 1)
    tiny.write_model(Path(parent.directory, "model"))
    (tmp_path / "link").symlink_to(parent.directory)
    child = Engine(recipe, {"model.source": "./link"})
    child.run("train")
    assert f"runs/{parent.id}/model" in catalogue.StoredRun(child.dir).lineage().uses
    if not is_in_lineage:  # As the first release wrote it.
        store.write_json(f"{child.dir}/lineage.json", {"format": 1, "created": "", "uses": []})
    assert prune(str(tmp_path / "store"), None, 0, False, print) == []


@pytest.mark.parametrize("name", ["result.json", "lineage.json", "../champion.json"])
@pytest.mark.parametrize("content", ["", '{"format": 1, "sta', "[]"])
def test_a_damaged_file_is_named_and_costs_nothing(tmp_path, name, content):
    old, champion = add(tmp_path, "a", 1), add(tmp_path, "a", 2)
    champions.set_champion(champion.directory, "promote", None)
    Path(champion.directory, name).write_text(content)
    with warnings.collecting() as said:
        assert {run.summary()["id"] for run in catalogue.all_runs(str(tmp_path))} == {old.id, champion.id}
    assert len(said) == 1 and f"{Path(name).name} is damaged" in said[0]
    assert champion.directory not in prune(str(tmp_path), None, 0, False, print)
