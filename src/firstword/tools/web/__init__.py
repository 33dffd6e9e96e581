"""The pages, as routes that any Starlette app can take in. They draw; explain/ does the sums."""
