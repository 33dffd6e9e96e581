"""POST /v1/messages, the dialect of Anthropic."""
