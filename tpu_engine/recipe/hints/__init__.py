"""This package answers a key that a recipe does not have: a slip, a misplaced key, or another tool's setting."""
