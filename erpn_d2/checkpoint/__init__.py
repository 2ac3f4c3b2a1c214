"""Saving, loading and migrating checkpoints, without executing code from them."""
