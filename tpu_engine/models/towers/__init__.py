"""A tower runs before the decoder. There are two: a vision tower, and T5's encoder."""
