"""From the sources of a recipe to packed rows of tokens, with an audit of what became of each row."""
