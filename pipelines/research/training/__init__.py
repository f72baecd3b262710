"""Training of a model directory from labelled cases."""
