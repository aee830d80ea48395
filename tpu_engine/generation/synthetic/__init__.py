"""Many prompts are answered, graded and made into rows here: for a source's `generate`, and for `podtune generate`."""
