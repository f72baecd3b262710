"""The HTTP API. Pages are read-only, and their forms call it to make changes."""
