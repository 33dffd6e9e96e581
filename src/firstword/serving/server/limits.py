"""The most that callers may bring. Schemas have limits of their own, in `text`."""

SILENCE_S = 75  # Long, since a new connection would be part of the next first token.
BODY_BYTES = 8 * 2**20
JSON_LEVELS = 200  # The parser's own.
MESSAGES = 10_000
TOOLS = 1_024
CHOICES = 128  # For each prompt.
REPLIES = 1_024  # Prompts times choices.
STOPS = 256
STOP_CHARACTERS = 1_024
BIASED_TOKENS = 4_096
KEY_CHARACTERS = 1_024
