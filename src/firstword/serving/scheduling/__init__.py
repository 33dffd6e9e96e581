"""What runs in each step, and on which pages.

This package is pure: no tensors, threads, I/O or clock. Time is an argument, so a replay is exact.
"""
