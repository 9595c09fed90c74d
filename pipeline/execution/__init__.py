"""Many fits of a few chains on the workers: planning them, running them and reusing them."""
