"""The audit is the account of what became of each row of the sources."""
