"""Runs the CUDA tests, two trainings and a speed benchmark, and writes a Markdown report."""
