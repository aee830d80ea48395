"""Group-relative policy optimisation samples a group of answers for each prompt, and trains on their rewards."""
