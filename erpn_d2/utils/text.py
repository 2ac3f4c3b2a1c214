"""Formatting counts and lists for messages."""

from collections.abc import Iterable

_MAX_EXAMPLES = 5


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format a count with its noun, as in "1 image" or "1,200 images"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_examples(names: Iterable[str]) -> str:
    """Format the first few distinct `names`, as in "a, b, c, d, e and 7 more"."""
    unique_names = list(dict.fromkeys(names))
    omitted_count = len(unique_names) - _MAX_EXAMPLES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(unique_names[:_MAX_EXAMPLES]) + suffix
