"""A source's `generate` is pinned, checked and turned into jobs here. `tasks/generate.py` runs those."""
