"""Argument checks, file writing, devices and progress reporting."""
