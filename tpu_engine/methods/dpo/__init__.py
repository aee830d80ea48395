"""Direct preference optimisation trains on pairs of answers, against a reference model."""
