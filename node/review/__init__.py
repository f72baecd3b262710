"""Readers' actions on results, exams, patients and clinical events."""
