"""Volumes with their geometry, resampling, and NIfTI files."""
