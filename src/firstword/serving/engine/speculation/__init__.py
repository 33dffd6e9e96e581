"""Guesses each stream's next tokens, so that one read of the weights can yield several.

A guess is kept only if it equals what the model itself draws there, so it never changes a reply.
"""
