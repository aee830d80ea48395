"""This package defines what a model computes.

`spec/`, `families/` and `layers/` describe a model and load no JAX when they are imported, so the orchestrator can
check a recipe. The rest builds and runs the model.
"""
