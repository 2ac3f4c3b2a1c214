"""Validation of config values and arguments. Each error names the key."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def check_range(
    key: str, value: float, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Raise ValueError unless `value` is finite and in [low, high], or (low, high] if `above`."""
    is_number = isinstance(value, int | float) and math.isfinite(value)
    if is_number and (low < value if above else low <= value) and value <= high:
        return
    expected = f"above {low}" if above else f"at least {low}"
    if high < math.inf:
        expected += f" and at most {high}"
    raise ValueError(f"{key} must be {expected}, got {value!r}")


def check_int_range(key: str, value: int, low: int = 1, high: float = math.inf) -> None:
    """Raise ValueError unless `value` is an integer in [low, high]."""
    if not isinstance(value, int):
        raise ValueError(f"{key} must be an integer, got {value!r}")
    check_range(key, value, low, high)


@contextmanager
def prefix_config_key(section: str) -> Iterator[None]:
    """Replace the argument name that starts a ValueError's message with `section.ARGUMENT`."""
    try:
        yield
    except ValueError as error:
        argument, _, message = str(error).partition(" ")
        raise ValueError(f"{section}.{argument.upper()} {message}") from None


def get_choice[T](key: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise a ValueError that lists the valid names."""
    if name not in choices:
        raise ValueError(f"{key} must be one of {list(choices)}, got {name!r}")
    return choices[name]
