"""The public location of `accelerate`."""

from .inference.acceleration import accelerate

__all__ = ["accelerate"]
