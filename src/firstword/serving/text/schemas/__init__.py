"""Turns a caller's JSON Schema into the rules of a grammar.

subschemas (keywords, references, unions) -> shapes (what a value may be) -> rules (Lark)

For arguments that are not JSON, `fields` writes the rules and `value_types` serves the parser.

llguidance has a compiler of its own for this. It fixes the order of properties, allows no `\\u`
escape under a pattern, and fails as a whole over one keyword, so it gets only ranges of numbers.
"""
