"""Validated settings: flags, flow files and the Python API all become one of these objects."""
