"""This package describes a model by its config, its weights' shapes and its costs. Nothing here loads JAX."""
