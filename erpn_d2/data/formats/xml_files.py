"""Parsing XML files without expanding entities or fetching anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lxml import etree

from ..files import check_annotation_file, read_bytes

MAX_XML_MEGABYTES = 50  # for the annotations of one image
MAX_STREAMED_MEGABYTES = 4000

_OPTIONS: dict[str, Any] = {
    "resolve_entities": False,
    "remove_blank_text": True,
    "remove_comments": True,
    "collect_ids": False,
}
_PARSER = etree.XMLParser(**_OPTIONS)


def parse_xml(path: str | Path) -> etree._Element:
    """Return the root element. Raise `ValueError` if the file is invalid or too large."""
    with _convert_syntax_errors(path):
        root = etree.fromstring(read_bytes(path, MAX_XML_MEGABYTES).lstrip(), _PARSER)
    _check_no_entities(root, path)
    return root


def iter_elements(path: Path, event: str, *tags: str) -> Iterator[etree._Element]:
    """Yield elements at their "start" or "end" `event`, while the file is read.

    Args:
        tags: the elements to yield; by default all.
    """
    check_annotation_file(path, MAX_STREAMED_MEGABYTES)
    with _convert_syntax_errors(path), open(path, "rb") as file:
        header = file.read(1024)
        file.seek(len(header) - len(header.lstrip()))
        events = etree.iterparse(file, (event,), tag=tags or None, **_OPTIONS)
        for index, (_, element) in enumerate(events):
            if not index:
                _check_no_entities(element, path)
            yield element


def identify_xml_format(path: Path) -> str | None:
    """Return "VOC", "CVAT" or None from the first elements. Raise `ValueError` on invalid XML."""
    elements = iter_elements(path, "start")
    root = next(elements)
    if root.tag.rpartition("}")[2].lower() not in ("annotation", "annotations"):
        return None
    for element in elements:
        if element.getparent() is root and element.tag in ("image", "track", "object"):
            return "VOC" if element.tag == "object" else "CVAT"
    return "CVAT" if root.find("meta") is not None else "VOC"


@contextmanager
def _convert_syntax_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        raise ValueError(f"{path} is not valid XML: {error.msg}") from error


def _check_no_entities(element: etree._Element, path: str | Path) -> None:
    dtd = element.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise ValueError(f"{path} defines XML entities, which are not allowed")
