"""The store: its files, and where runs, champions and models lie in it. Nothing here loads JAX."""
