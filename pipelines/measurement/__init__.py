"""Lesion measurement within one exam, and lesion tracking between exams."""
