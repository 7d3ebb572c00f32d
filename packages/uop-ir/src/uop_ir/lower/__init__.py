"""Lowering: the passes that turn any graph into one that a stage with few ops can take."""
