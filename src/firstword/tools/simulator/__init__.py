"""Drives the engine's own core in virtual time."""
