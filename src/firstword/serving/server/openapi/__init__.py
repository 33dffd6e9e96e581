"""GET /openapi.json. It is imported only when asked for."""
