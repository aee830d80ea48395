"""This package tells people about a run, through warnings, artifacts in Prefect, the data audit and the report."""
