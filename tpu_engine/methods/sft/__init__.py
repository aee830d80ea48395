"""Supervised fine-tuning lowers the negative log-likelihood of the supervised tokens."""
