"""Batch prediction from a model store."""
