"""Label conversion, synthesis, training and evaluation."""
