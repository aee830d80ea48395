"""Each mixer and each feed-forward part is a layer kind, in a file of its own. Importing one loads no JAX."""
