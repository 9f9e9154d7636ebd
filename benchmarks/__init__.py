"""Times torch_ferrum beside its peers and the machine's ceilings. Run `python -m benchmarks --help`."""
