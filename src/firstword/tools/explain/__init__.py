"""Says why a first token took as long as it did."""
