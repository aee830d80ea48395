"""This package runs on a host. It has the agent, the start-up of the jobs' process, and each stage's handler."""
