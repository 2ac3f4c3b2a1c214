"""The benchmarks of the documentation: `python -m projects.benchmarks.NAME --help`."""
