"""Whatever happens to a store, its champion loads, and the published files give the scores that their card states."""

import contextlib
import random
import shutil
from pathlib import Path

import ml_dtypes
import pytest
import yaml

from flows.finetune import finetune
from tasks.release import catalogue
from tasks.release.promotion import promote_by_hand
from tasks.release.pruning import prune
from tests import tiny
from tests.inprocess import killed_after
from tpu_engine.errors import PodtuneError
from tpu_engine.inference import load
from tpu_engine.storage import champions

EDITS = {
    "train.learning_rate": [1e-5, 0.003, 0.006, 0.01],
    "export.dtype": ["auto", "bfloat16", "float32"],
    "export.shard_gb": [4, 3e-5],
    "data.chat_template": [None, "{# edited #}" + tiny.TEMPLATE],
    "model.lora": [None, {"rank": 4}],
}
TRAINING = ("train.learning_rate", "model.lora")


class Story:
    """A store, and the things that befall it."""

    def __init__(self, folder, seed):
        self.recipe = str(tiny.write_project(folder, gate={}, publish={"repo": "me/bot"}))
        tiny.write_model(folder / "model", dtype=ml_dtypes.bfloat16)
        self.root = folder / "store"
        self.home = str(self.root / "runs/tiny")
        self.random = random.Random(seed)
        self.settings = {key: values[0] for key, values in EDITS.items()}
        self.trained_with = {}

    def run(self):
        try:
            finetune(self.recipe, self.settings)
        finally:
            for folder in Path(self.home).glob("[0-9a-f]*/"):
                self.trained_with.setdefault(str(folder), {key: self.settings[key] for key in TRAINING})

    def change_settings(self):
        for key in self.random.sample(list(EDITS), 2):
            self.settings[key] = self.random.choice([value for value in EDITS[key] if value != self.settings[key]])

    def edit(self):
        self.change_settings()
        self.run()

    def kill(self):
        self.change_settings()
        with killed_after(self.random.randrange(35), "/runs/"):
            self.run()

    def delete(self):
        folders = [*self.root.glob("runs/*/*/checkpoints"), *self.root.glob("[cps]*/*/")]
        if folders:
            shutil.rmtree(self.random.choice(sorted(folders)))

    def damage(self):
        patterns = ["*/*.json", "*/*.yaml", "*/stages/*", "*/model/*", "*/model/*.safetensors", "champion.json"]
        paths = sorted(Path(self.home).glob(self.random.choice(patterns)))
        if not paths:
            return
        champion = champions.champion_of(self.home)
        path = self.random.choice(paths)
        content = path.read_bytes()
        path.write_bytes(self.random.choice([content[: len(content) // 2], content[:-64] + b"\x7f" * 64]))
        # Damage to the champion itself is mended as the error messages say.
        is_its_model = path.is_relative_to(f"{champion}/model") or path == Path(f"{champion}/stages/export.json")
        if path.name == "champion.json" or is_its_model:
            finetune(self.recipe, self.trained_with[champion] | {"gate": None, "publish": None})
            if path.name != "champion.json":
                finetune(self.recipe, self.trained_with[champion])
            promote_by_hand(catalogue.StoredRun(champion), "promote by hand", print)

    def prune(self):
        prune(str(self.root), None, self.random.randrange(2), False, print)

    def rollback(self):
        if earlier := catalogue.predecessor(self.home):
            promote_by_hand(earlier, "rollback", print)


def published_and_stated_loss(repo, folder, reference):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in repo["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    card = yaml.safe_load(repo["files"]["README.md"].decode().split("---")[1])
    stated = {metric["type"]: metric["value"] for metric in card["model-index"][0]["results"][0]["metrics"]}
    return reference("causal.chat_loss", folder=str(folder), rows=tiny.chat_rows(13, seed=1)), stated["loss"]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2))
def test_the_champion_loads_and_its_card_is_true(tmp_path, quick_flows, reference, seed):
    story = Story(tmp_path, seed)
    story.run()
    events = ["run", "delete", "prune", *["edit", "kill"] * 3, *["damage", "rollback"] * 2]
    story.random.shuffle(events)
    for event in events:
        print(event, story.settings)
        with contextlib.suppress(PodtuneError):  # A refusal that names its cause is in order; a traceback is not.
            getattr(story, event)()
        assert load(story.home).encode("1 red")
        measured, stated = published_and_stated_loss(quick_flows.repos["me/bot"], tmp_path / "published", reference)
        assert measured == pytest.approx(stated, abs=2e-5)
