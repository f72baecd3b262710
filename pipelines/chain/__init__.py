"""The chain of stages from images to labels, shared by `process`, `segment` and the node."""
