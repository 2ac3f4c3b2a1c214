"""Rendering a Jinja template to one self-contained HTML file."""

import base64
import functools
import io
import math
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from ..utils.files import PathLike, atomic_write

THUMBNAIL_SIZE = 560


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_jpeg(image: Image.Image) -> str:
    """Return a data URI of `image`, which is first shrunk in place to `THUMBNAIL_SIZE`."""
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=78)
    return encode_data_uri("image/jpeg", jpeg.getvalue())


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def format_number(value: float | None, format_spec: str = ".1f") -> str:
    """Format `value`, or return a dash if it is None, NaN or infinite."""
    return format(value, format_spec) if is_finite(value) else "\N{EN DASH}"


def write_html(path: PathLike, template_name: str, **context: Any) -> None:
    """Render a file of `templates/` with `context`, and write it atomically to `path`."""
    html = _get_environment().get_template(template_name).render(context)
    with atomic_write(Path(path)) as file:
        # Python decodes a non-UTF-8 file name to surrogates, which UTF-8 cannot encode.
        file.write(html.encode(errors="replace"))


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = format_number
    environment.tests["finite"] = is_finite
    return environment
