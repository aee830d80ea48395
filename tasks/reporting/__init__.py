"""What people are told: warnings, artifacts in Prefect, the data audit and the run report."""
