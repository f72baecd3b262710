"""Identification of the sequence of each series, from headers alone."""
