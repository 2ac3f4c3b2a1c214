"""Parsing JSON files against a schema."""

import contextlib
import json
from pathlib import Path

import msgspec

from ..files import read_bytes


def read_json[T](path: str | Path, schema: type[T], format_name: str, max_megabytes: int) -> T:
    """Parse one file. Numeric strings are converted, and keys outside `schema` skipped."""
    content = read_bytes(path, max_megabytes)
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(content, type=schema, strict=False)
    try:
        # `json` is slower, but accepts NaN and byte order marks, and reports line numbers.
        return msgspec.convert(json.loads(content), schema, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: not {format_name} JSON: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from error
