"""A model's chat format: messages become tokens and labels, and sampled tokens become a message again."""
