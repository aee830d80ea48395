"""A lease is a run's hold on its hosts, and locks keep other flows from the run."""
