"""Learn the traffic, search in virtual time, verify for real, and keep only what wins."""
