"""Whether a job fits a TPU slice, and with which settings. `plans` and `slice_types` load no JAX."""
