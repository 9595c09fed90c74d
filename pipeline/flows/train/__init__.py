"""Training into a model store."""
