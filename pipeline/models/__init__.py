"""What a model is: a chain of built-ins, users' functions and saved networks."""
