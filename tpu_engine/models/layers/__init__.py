"""Layer kinds: one file for each mixer and each feed-forward part. Importing one loads no JAX."""
