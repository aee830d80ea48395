"""How good a model is. `intervals` and `gate` load no JAX."""
