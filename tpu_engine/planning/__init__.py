"""Whether a job fits a TPU slice, and with which settings. `slices` loads no JAX."""
