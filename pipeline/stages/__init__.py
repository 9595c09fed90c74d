"""What runs on the workers: inspecting a chain, fitting its stages, and predicting with a stored one."""
