"""The serving path: all that a request passes through, from its socket to the kernels."""
