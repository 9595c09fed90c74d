"""Training PyTorch modules: one at a time in a plain loop, or many as one stack."""
