"""What the orchestrator and a host say to each other: jobs, events and results. Nothing here loads JAX."""
