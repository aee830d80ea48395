"""Find the files or the Hub data set that a recipe's source names, and count what became of its rows."""
