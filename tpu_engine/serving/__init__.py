"""`podtune serve`. All but `batcher` and `text` need the `serve` extra."""
