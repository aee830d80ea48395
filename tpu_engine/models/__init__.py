"""What a model computes. `architecture`, `families` and `config` load no JAX."""
