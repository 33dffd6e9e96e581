"""The C++ core, and the packing of weights for it."""
