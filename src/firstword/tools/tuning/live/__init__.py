"""Tunes a server while it serves."""
