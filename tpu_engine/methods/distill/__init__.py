"""In distillation, a student learns a teacher's whole distribution, on the data's answers or on its own."""
