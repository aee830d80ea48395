"""A layout is the set of columns that a row has, such as Alpaca's or ShareGPT's. Each layout becomes a `Sample`."""
