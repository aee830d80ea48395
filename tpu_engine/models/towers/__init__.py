"""A tower runs before the decoder. `kind.py` defines a vision tower, `vision.py` runs one, and `encoder.py` is T5's."""
