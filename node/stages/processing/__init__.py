"""Runs the models on an exam and stores the result."""
