"""How good a model is. `intervals` loads no JAX."""
