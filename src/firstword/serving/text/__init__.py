"""Between text and tokens, in both directions."""
