"""Times memconv beside what a user would pick instead. Run `python -m benchmarks --help`."""
