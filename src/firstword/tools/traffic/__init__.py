"""What is asked of a server and what came of it: workloads, traces, records and statistics."""
