"""Histogram gradient boosting on the native core, for `auto`."""
