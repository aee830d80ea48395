"""A plan says whether a job fits a TPU slice, and with which strategy.

`plans`, `slice_types` and `timings` load no JAX.
"""
