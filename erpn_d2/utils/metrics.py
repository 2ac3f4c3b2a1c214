"""Reading the `metrics.json` file that Detectron2's `JSONWriter` appends to."""

import json
import os
from collections.abc import Iterator
from typing import Any

from .files import PathLike


def read_metrics(path: PathLike) -> Iterator[dict[str, Any]]:
    """Yield each record that has an integer "iteration". A missing file has no records."""
    if not os.path.isfile(path):
        return
    with open(path, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:
                # After a kill, the resumed run's first record follows the truncated one.
                record = json.loads(line[max(line.rfind('{"'), 0) :])
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("iteration"), int):
                yield record
