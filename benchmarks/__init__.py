"""Speed, memory and endurance, measured beside what people use today. Run `python -m benchmarks --help`."""
