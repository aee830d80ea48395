"""This package turns a recipe's sources into packed rows of tokens, with an audit of what became of each row."""
