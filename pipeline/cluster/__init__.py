"""Devices, the worker plan, and running work on Dask. No other package knows Dask."""
