"""A recipe's model is placed on a mesh with the head and the dropout that its method asks for."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.spec.mesh_sizes import mesh_sizes
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel, config_of


def place_model(mesh: Mesh, recipe: Recipe, config: Config) -> ShardedModel:
    method = method_of(recipe)
    return ShardedModel.on(mesh, recipe, config, as_classifier=method.trains_classifier, dropout=method.uses_dropout)


def open_model(recipe: Recipe, converted: str, devices: Sequence[Any], has_images: bool = False) -> ShardedModel:
    """Place the converted model on the mesh that the recipe makes of these devices."""
    config = config_of(converted, has_images)
    sizes = mesh_sizes(recipe, architecture(config), len(devices))
    return place_model(make_mesh(sizes, devices), recipe, config)
