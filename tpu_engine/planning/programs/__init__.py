"""A run's programs are traced here from shapes alone, and lowered or compiled for devices that need not be here."""
