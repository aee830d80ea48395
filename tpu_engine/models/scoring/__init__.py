"""This package computes log-probabilities and divergences at the supervised tokens, without the full logits."""
