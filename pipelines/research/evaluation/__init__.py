"""Scoring of predicted labels against reference labels."""
