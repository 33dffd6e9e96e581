"""The real scheduler and cache, in virtual time."""
