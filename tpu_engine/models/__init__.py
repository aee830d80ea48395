"""What a model computes.

Describing a model loads no JAX, so that the orchestrator can check a recipe: `config`, `families`, `architecture`,
`layers`, `weight_specs`, `cost`, `lora` and `kernel_choice` import none.
"""
