"""This package holds the work behind `podtune pod`, which handles a set of hosts as one."""
