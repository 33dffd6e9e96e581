"""The load tester. It needs no model."""
