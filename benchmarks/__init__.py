"""tidegate beside its peers and the database's own speed. Run `python -m benchmarks --help`."""
