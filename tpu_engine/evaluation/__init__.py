"""Evaluation measures how good a model is. `intervals` loads no JAX."""
