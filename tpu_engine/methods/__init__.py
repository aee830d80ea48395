"""The ways to train: a file for each, which holds its `Method` record and its objective.

The orchestrator reads the records and must not load JAX. So a method's file imports JAX, and the modules that need it,
inside the functions that compute.
"""
