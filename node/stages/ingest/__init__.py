"""Indexes received objects by patient, exam and series, and validates each exam after its quiet period."""
