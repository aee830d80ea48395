"""One Prefect task a stage. Nothing here imports JAX: accelerator work runs in child processes."""
