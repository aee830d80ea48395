"""A plan says whether a job fits a TPU slice, and with which strategy.

`plans` and `slice_types` load no JAX.
"""
