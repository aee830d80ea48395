"""This package holds everything that generates tokens, and the graders that score them."""
