"""The Responses dialect. `reply` answers a whole conversation, and `state` stands before it."""
