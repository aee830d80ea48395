"""This package holds the Prefect flows, and the command line that runs them."""
