"""Retrieves a patient's earlier exams from the archive, or imports them from files."""
