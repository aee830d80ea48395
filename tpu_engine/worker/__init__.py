"""What runs on a host: the agent that starts jobs, the start-up of a job, and the handler for each stage."""
