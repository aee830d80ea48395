"""PyTorch, transformers, PEFT and TRL as the independent reference.

The other modules here run in `.venv-reference`, and import nothing of podtune's. A test calls one of their functions
as `reference("causal.loss", folder=...)`; arguments and results are plain values and NumPy arrays.
"""
