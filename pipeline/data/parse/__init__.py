"""Cells as numbers, dates and labels. Stores depend on these rules, so they are not extended."""
