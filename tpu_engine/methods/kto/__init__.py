"""In Kahneman-Tversky optimisation, each answer is labelled good or bad by itself."""
