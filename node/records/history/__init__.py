"""A patient's results and events as input to the response rules."""
