"""Volume changes and suggested responses. This package imports no image library, so that commands start quickly."""
