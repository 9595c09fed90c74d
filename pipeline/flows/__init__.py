"""The product's jobs. Each reads as its few steps; the machinery lives in the packages below."""
