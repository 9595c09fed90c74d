"""Retraining that promotes only what has earned it."""
