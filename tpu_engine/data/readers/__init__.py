"""Each reader yields the rows of one file format, with the line on which each row starts."""
