"""Image processing and measurement, with no access to the network, the database or the configuration file."""
