"""The `DatasetReader` for CSV files with a header and one row per box."""

import csv
import itertools
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import check_annotation_file, find_subdirectory, list_files
from .annotations import SplitAnnotations
from .base import DatasetReader, name_split_files
from .builder import SplitBuilder, parse_declared_size
from .image_paths import ImagePathResolver, get_dataset_directory, list_image_directories

_SUFFIXES = (".csv", ".tsv")
_MAX_MEGABYTES = 4000
_MAX_TITLE_LINES = 20
_DEFAULT_CLASS = "object"
# Column names are compared in lower case, without spaces and punctuation.
_ALIASES = {
    "file": "filename file imagename imagefile imagepath filepath image path img imageid frame",
    "class": "class label classname labelname category categoryname name classid categoryid",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "split": "split subset set",
    "difficult": "difficult",
}
_VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")  # these files copy the numbers of VOC XML
_CORNERS = (_VOC_CORNERS, ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
_XYWH = (("bboxx", "bboxy", "bboxwidth", "bboxheight"), ("left", "top", "width", "height"))


class _Header(NamedTuple):
    line_count: int  # up to and including the header
    delimiter: str
    names: list[str]
    box_names: tuple[str, ...]
    columns: dict[str, int]  # by key of `_ALIASES`


class CSVReader(DatasetReader[SplitBuilder]):
    """Reads the tables of TensorFlow's tutorials, Roboflow, VoTT and makesense.ai."""

    layout_description = "CSV files"

    def detect_splits(self, path: Path) -> dict[str, SplitBuilder]:
        """A table can have a split column, so this parses it."""
        headers = {p: header for p in _list_tables(path) if (header := _find_header(p))}
        directory = path if path.is_dir() else get_dataset_directory(path)
        for table_path in _list_tables(path) if headers else ():
            if table_path not in headers and "all" not in name_split_files([table_path]):
                raise _create_header_error(table_path)  # it is named after a split
        builders: dict[str, SplitBuilder] = {}
        for name, table_path in name_split_files(list(headers)).items():
            splits = _parse_table(table_path, headers[table_path], directory, name)
            prefix = f"{name}_" if splits.keys() & builders.keys() else ""
            builders |= {prefix + split: builder for split, builder in splits.items()}
        return builders

    def check_near_match(self, path: Path) -> None:
        for table_path in _list_tables(path):
            raise _create_header_error(table_path)

    def read_split(self, source: SplitBuilder) -> SplitAnnotations:
        return source.build()


def _list_tables(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in _SUFFIXES else []
    names = "annotations", "labels", "data", "images"
    directories = filter(None, [path, *(find_subdirectory(path, name) for name in names)])
    return [
        directory / name for directory in directories for name in list_files(directory, _SUFFIXES)
    ]


def _create_header_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} needs to be UTF-8 text with a header that names the columns filename, class, "
        "xmin, ymin, xmax and ymax"
    )


def _find_header(path: Path) -> _Header | None:
    check_annotation_file(path, _MAX_MEGABYTES)
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = [file.readline(2**16) for _ in range(_MAX_TITLE_LINES)]
    for (line_count, line), delimiter in itertools.product(enumerate(lines, start=1), ",;\t|"):
        cells = [] if "\0" in line else next(csv.reader([line], delimiter=delimiter), [])
        names = list(map(_normalize_column_name, cells))
        box_names = next((box for box in (*_CORNERS, *_XYWH) if set(box) <= set(names)), ())
        columns = {}
        for key, aliases in _ALIASES.items():
            matches = (
                alias for alias in aliases.split() if alias in names and alias not in box_names
            )
            if alias := next(matches, None):
                columns[key] = names.index(alias)
        if box_names and "file" in columns:
            for name in (*box_names, *(names[index] for index in columns.values())):
                if names.count(name) > 1:
                    raise ValueError(f"{path} has more than one column named {name}")
            other_names = set(names) - {"", *box_names, *(names[i] for i in columns.values())}
            if "class" not in columns and other_names:
                raise ValueError(
                    f"{path} has no column named class or label. Rename the one among "
                    f"{', '.join(sorted(other_names))} that has the classes, or add one."
                )
            return _Header(line_count, delimiter, names, box_names, columns)
    return None


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _parse_table(
    path: Path, header: _Header, directory: Path, default_split: str
) -> dict[str, SplitBuilder]:
    columns, splits = header.columns, {}
    get_box = operator.itemgetter(*map(header.names.index, header.box_names))
    max_coordinate, has_fractions = 0.0, False
    for line_number, row in _iter_rows(path, header):
        cells = {key: row[index].strip() for key, index in columns.items()}
        split, file_name, texts = cells.get("split") or default_split, cells["file"], get_box(row)
        if split not in splits:
            resolver = ImagePathResolver(list_image_directories(directory, split))
            splits[split] = SplitBuilder(), resolver, dict[str, int]()
        builder, resolver, image_indices = splits[split]
        try:
            if (index := image_indices.get(file_name)) is None:
                size = parse_declared_size(cells.get("width"), cells.get("height"))
                index = builder.add_image(
                    resolver.resolve_path(file_name), f"{file_name} in {path}", size
                )
                image_indices[file_name] = index
            if not "".join(texts).strip():  # an image without objects
                continue
            box = _parse_numbers(texts)
            if max_coordinate <= 1:
                max_coordinate = max(max_coordinate, *box)
                has_fractions |= any(value % 1 for value in box)
            if header.box_names in _XYWH:
                box[2:] = box[0] + box[2], box[1] + box[3]
            is_difficult = cells.get("difficult", "").lower() in ("1", "1.0", "true", "yes")
            class_name = cells.get("class", _DEFAULT_CLASS)
            builder.add_box(index, class_name, box, header.box_names == _VOC_CORNERS, is_difficult)
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from error
    if max_coordinate <= 1 and has_fractions:
        raise ValueError(f"{path}: boxes must be in pixels, got normalized coordinates")
    return {split: builder for split, (builder, *_) in splits.items()} or {
        default_split: SplitBuilder()
    }


def _iter_rows(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row, except for empty rows and repeated headers."""
    column_count, box_column = len(header.names), header.names.index(header.box_names[0])
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            rows = csv.reader(
                itertools.islice(file, header.line_count, None),
                delimiter=header.delimiter,
                skipinitialspace=True,
            )
            for row in rows:
                line_number = header.line_count + rows.line_num
                if not "".join(row).strip():
                    continue
                if len(row) != column_count:
                    if any(row[column_count:]) or (any(row[1:]) and any(header.names[len(row) :])):
                        raise ValueError(
                            f"{path}, line {line_number}: expected {column_count} cells, "
                            f"got {len(row)}"
                        )
                    row += [""] * (column_count - len(row))
                cell = row[box_column]
                if cell[:1].isdigit() or _normalize_column_name(cell) != header.box_names[0]:
                    yield line_number, row
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(f"{path} is not a UTF-8 CSV file: {error}") from error


def _parse_numbers(texts: tuple[str, ...]) -> list[float]:
    try:
        return list(map(float, texts))
    except ValueError:
        for text in texts:
            if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
                raise ValueError(
                    f"the comma in {text!r} can be a decimal or a thousands separator"
                ) from None
        return [float(text.replace(",", ".")) for text in texts]
