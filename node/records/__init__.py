"""The exam state machine, pending tasks, result storage and read models, shared by all stages."""
