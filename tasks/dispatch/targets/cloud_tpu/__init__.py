"""`compute.target: tpu` creates a Cloud TPU slice for the run."""
