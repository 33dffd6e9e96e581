"""HTTP: a thin module for each API dialect, over the engine's one internal request."""
