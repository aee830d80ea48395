"""`python -m flows.cli` runs podtune where the `podtune` command is not on the path."""

from flows.cli import main

main()
