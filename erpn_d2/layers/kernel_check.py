"""Validating a Triton kernel on a device before its first use."""

import functools
import logging
from collections.abc import Callable

import torch

logger = logging.getLogger("detectron2.erpn")


def cache_kernel_check(
    name: str, check: Callable[[torch.device], None]
) -> Callable[[torch.device], bool]:
    """Wrap `check` so that it runs once per device, and logs a warning instead of raising.

    Args:
        name: the kernel's name in the warning.
        check: raises if the kernel fails or computes incorrect results on the device.

    Returns:
        A function that returns whether `check` passed on a device.
    """

    @functools.cache
    def passes_check(device: torch.device) -> bool:
        try:
            check(device)
        except Exception as error:  # Triton needs a recent GPU, a C compiler and Python's headers
            logger.warning(
                "The Triton %s kernel failed its check on %s, so a slower implementation runs, "
                "without CUDA graphs: %s",
                name,
                device,
                summarize_error(error),
            )
            return False
        return True

    return passes_check


def summarize_error(error: Exception) -> str:
    """Return the exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def generate_test_boxes(image_count: int, box_count: int, image_size: int) -> torch.Tensor:
    """Return (image_count, box_count, 4) seeded CPU boxes. Integer corners make IoUs exact."""
    generator = torch.Generator().manual_seed(0)
    shape = image_count, box_count, 2
    corners = torch.randint(image_size, shape, generator=generator, device="cpu")
    sizes = torch.randint(image_size // 2, shape, generator=generator, device="cpu")
    return torch.cat([corners, corners + sizes], dim=2).float()
