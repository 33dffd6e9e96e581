"""Speculative decoding: drafts each task's next tokens, so that one step can yield several.

A draft token is kept only if it equals what the model itself draws, so it never changes a reply.
"""
