"""Odds-ratio preference optimisation is SFT on the chosen answer, plus a push on its odds. It needs no reference."""
