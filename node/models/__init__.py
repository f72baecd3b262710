"""The catalogue, installation, verification and selection of models."""
