"""Conversion, brain extraction and registration."""
