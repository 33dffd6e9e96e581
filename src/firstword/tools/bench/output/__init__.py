"""Results as a table, a page, CSV and JSON."""
