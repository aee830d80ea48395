"""The readers of data files: each yields the rows of one format, with the line on which each starts."""
