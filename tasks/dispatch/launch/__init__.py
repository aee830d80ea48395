"""These modules start a job's processes, here or on remote hosts, and follow them to the job's result."""
