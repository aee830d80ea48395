"""Each stage is a Prefect task. Nothing here imports JAX: accelerator work runs in other processes."""
