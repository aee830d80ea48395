"""The first stage: fix the model's and the data's revisions, and refuse what cannot work."""

from dataclasses import dataclass

from tasks.dispatch import check_target, lease
from tasks.dispatch.tokens import load_tokens
from tasks.stage import Relay, stage
from tpu_engine import preflight, runs
from tpu_engine.data.prepare import pin_data
from tpu_engine.data.tokenizer import recipe_template
from tpu_engine.errors import BadInput
from tpu_engine.hub import PinnedModel, pin_model
from tpu_engine.job import Job
from tpu_engine.models.config import read_config
from tpu_engine.models.families import architecture
from tpu_engine.publish import check_access
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Mesh


@dataclass(frozen=True)
class Pinned:
    recipe: Recipe
    model: PinnedModel

    @property
    def converted(self) -> str:
        return runs.converted_dir(self.recipe, self.model.digest())


@stage(2, 10)
def pin(recipe: Recipe, *stages: str) -> Pinned:
    """Checks what the named later stages will need."""
    load_tokens()
    if "train" in stages and not recipe.data.train:
        raise BadInput("data.train: name at least one source")
    if "prepare" in stages:
        recipe = pin_data(recipe)
    model = pin_model(recipe.model.source, recipe.model.revision)
    pinned = {
        "model": recipe.model.model_copy(update={"revision": model.revision}),
        "data": recipe.data.model_copy(update={"chat_template": recipe_template(recipe.data)}),  # Hosts lack the file.
    }
    recipe = recipe.model_copy(update=pinned)
    if "convert" in stages:
        config = read_config(model.uri("config.json"))
        model.weight_files()
        preflight.check_model(recipe, config)
        if {"train", "evaluate"} & set(stages) and (devices := _devices(recipe)):
            preflight.mesh_sizes(recipe, architecture(config), devices, training="train" in stages)
    if "train" in stages:
        preflight.check_wandb(recipe)
    if "publish" in stages and recipe.publish:
        check_access(recipe.publish)
    return Pinned(recipe, model)


def _devices(recipe: Recipe) -> int | None:
    """The target's device count, if it is to be had cheaply. Every job checks its mesh again before it loads."""
    compute = check_target(recipe)
    if compute.tpu and compute.wanted_platform() == "tpu":
        return compute.tpu.devices()
    if compute.devices_per_process and compute.target == "local":
        return compute.processes * compute.devices_per_process
    if compute.target != "local" or (compute.mesh == Mesh() and compute.processes == 1):
        return None
    with lease(recipe, "") as workers:
        return workers.run(Job(stage="devices", recipe=recipe), Relay())["devices"]
