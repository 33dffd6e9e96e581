"""The tools around the server: they measure, explain, simulate and tune it."""
