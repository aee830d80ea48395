"""The recipe: its schema, and how it is read. Importing this loads no JAX."""

from tpu_engine.recipe.reader import load_recipe
from tpu_engine.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe"]
