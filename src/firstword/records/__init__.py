"""The record of a request, which the server writes and the tools read, and its statistics."""
