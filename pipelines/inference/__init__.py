"""Inference with models in nnU-Net's format."""
