"""Figures and images for readers."""
