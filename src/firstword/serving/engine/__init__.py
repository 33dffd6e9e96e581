"""Turns jobs into replies.

job   -> processor (template, tokens, grammar) -> driver's inbox -> core -> backend
delta <- output (text, reasoning, tool calls)  <- driver's outbox <-
"""
