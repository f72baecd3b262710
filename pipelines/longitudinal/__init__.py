"""Alignment and coverage checks between two segmented exams of one patient."""
