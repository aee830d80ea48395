"""The catalogue of runs, and how one becomes the champion and reaches the Hub."""
