"""The ways to train. Each method is a folder, and the files beside the folders hold what the methods share.

In a method's folder, `settings.py` is its section of the recipe, and `method.py` is its `Method` record, with its
defaults and checks. The orchestrator reads both, so they load no JAX. `objective.py` has the loss, in JAX.
"""

# The recipe imports each method's settings, which need the recipe's `Section`. So the recipe is always loaded first.
import tpu_engine.recipe  # noqa: F401
