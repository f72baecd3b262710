"""Health checks, metrics and alerts. None of their output identifies a patient."""
