"""The orchestrator and a host exchange these jobs, events and results. Nothing here loads JAX."""
