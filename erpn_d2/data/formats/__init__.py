"""Annotation formats. To add one, subclass `DatasetReader` and append an instance to `READERS`."""

from .base import DatasetReader
from .coco import COCOReader
from .csv_table import CSVReader
from .cvat import CVATReader
from .labelme import LabelMeReader
from .voc import VOCReader
from .yolo import YOLOReader

# In priority order: the first reader that detects a split reads the dataset.
READERS: tuple[DatasetReader, ...] = (
    VOCReader(),
    COCOReader(),
    CVATReader(),
    LabelMeReader(),
    YOLOReader(),
    CSVReader(),
)
