"""These are the routines under the layers. Several have an implementation each for a TPU, a GPU and a CPU."""
