"""This package has the accelerators' published figures, and says how arrays are sharded over them."""

from tpu_engine.hardware import gpu_compiler

gpu_compiler.hide_from_jax()  # Whatever takes JAX's devices has imported this package first.
