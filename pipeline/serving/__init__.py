"""Predicting with a stored version, and exporting one."""
