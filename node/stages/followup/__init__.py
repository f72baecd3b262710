"""Aligns a patient's results, tracks lesions across them, and records the response assessments."""
