"""The `DatasetReader` for Pascal VOC."""

from pathlib import Path

from ..annotations import SplitAnnotations
from ..base import DatasetReader
from ..builder import SplitBuilder
from ..paired_files import PairedFormat, PairedSource, check_list_entry, find_paired_sources
from ..xml_files import identify_xml_format
from .parser import read_voc_file

_FORMAT = PairedFormat("XML", ".xml", lambda path: identify_xml_format(path) == "VOC", True)


class VOCReader(DatasetReader[PairedSource]):
    """Reads VOC's layout, and the exports of labelImg, roLabelImg, CVAT and other tools."""

    layout_description = "VOC XML files"

    def detect_splits(self, path: Path) -> dict[str, PairedSource]:
        return find_paired_sources(path, _FORMAT)

    def read_split(self, source: PairedSource) -> SplitAnnotations:
        files, builder = source.files, SplitBuilder(issues=source.issues)
        is_cvat_export = _is_cvat_labelmap(files.directory / "labelmap.txt")
        for stem in source.stems:
            xml_path = files.get_annotation_path(stem)
            if is_cvat_export and stem in files.image_files and stem not in files.annotation_files:
                builder.add_image(files.get_image_path(stem), xml_path)  # it has no objects
                continue
            check_list_entry(source, stem)
            content = read_voc_file(xml_path)
            image_path = files.get_image_path(stem, content.image_name)
            index = builder.add_image(image_path, xml_path, content.declared_size)
            is_zero_based = is_cvat_export or content.is_zero_based
            for name, corners, is_continuous, is_difficult, degrees in content.objects:
                is_one_based = not (is_zero_based or is_continuous)
                builder.add_box(index, name, corners, is_one_based, is_difficult, degrees or 0)
        return builder.build()


def _is_cvat_labelmap(path: Path) -> bool:
    """CVAT's lines are `label:color:parts:actions`. Other tools list only names in that file."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.readline(1024).count(b":") >= 3
