"""The storage format of the release fixtures, shared by their generator and their tests.

A torch checkpoint is a ZIP archive of one pickle and one record per tensor storage. A packed
checkpoint (`*.pth.xz`) is that archive without the records that can be regenerated from a seed.
Unpacking restores every record byte for byte, so the pickle is the one that the release wrote.
"""

import functools
import hashlib
import io
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import numpy as np

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_v1"
DATASET_NAME = "shapes"
_SEEDED_RECORDS = "seeded_records.json"


@functools.cache
def _generate_random_pool():
    """NumPy guarantees that the stream of RandomState is the same in every version."""
    return np.random.RandomState(0).random_sample(1_000_003)


def generate_values(offset, count, low, high):
    """Return `count` float32 values in [`low`, `high`], read cyclically from index `offset`."""
    pool = _generate_random_pool()
    tail = pool[offset : offset + count]
    period = np.concatenate([tail, pool[: min(offset, count - len(tail))]])
    return np.resize((low + (high - low) * period).astype("<f4"), count)


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()


def pack_checkpoint(source, destination, arguments_by_digest):
    """Replace each record in `arguments_by_digest` with its arguments for `generate_values`."""
    buffer, seeded_records = io.BytesIO(), {}
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(buffer, "w") as packed:
        for name in original.namelist():
            content = original.read(name)
            if arguments := arguments_by_digest.get(compute_digest(content)):
                seeded_records[name], content = arguments, b""
            packed.writestr(zipfile.ZipInfo(name), content)
        packed.writestr(zipfile.ZipInfo(_SEEDED_RECORDS), json.dumps(seeded_records))
    destination.write_bytes(lzma.compress(buffer.getvalue()))


def unpack_checkpoint(source, destination):
    buffer = io.BytesIO(lzma.decompress(source.read_bytes()))
    with zipfile.ZipFile(buffer) as packed, zipfile.ZipFile(destination, "w") as restored:
        seeded_records = json.loads(packed.read(_SEEDED_RECORDS))
        for name in packed.namelist():
            if name in seeded_records:
                restored.writestr(name, generate_values(*seeded_records[name]).tobytes())
            elif name != _SEEDED_RECORDS:
                restored.writestr(name, packed.read(name))


def unpack_fixture(name, parent_directory):
    """Copy the fixture `name` into `parent_directory`, unpack its checkpoints, return the copy."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / name, parent_directory / name)
    for path in list(directory.rglob("*.pth.xz")):
        unpack_checkpoint(path, path.with_suffix(""))
        path.unlink()
    return directory


def read_json(path):
    return json.loads(path.read_text())


def list_validation_images():
    return sorted((FIXTURE_DIRECTORY / DATASET_NAME / "val").iterdir())


def serialize_output(output):
    """Convert one image's output to rows of [x0, y0, x1, y1, score], with a class if detected."""
    instances, proposals = output["instances"], output["proposals"]
    detection_columns = instances.pred_boxes.tensor, instances.scores, instances.pred_classes
    proposal_columns = proposals.proposal_boxes.tensor, proposals.objectness_logits
    return {
        name: np.column_stack([column.double().numpy() for column in columns]).round(5).tolist()
        for name, columns in (("detections", detection_columns), ("proposals", proposal_columns))
    }


def find_targets(node):
    """Return the set of `_target_` strings in a parsed lazy config."""
    if isinstance(node, dict):
        return find_targets(list(node.values())) | ({node.get("_target_")} - {None})
    if isinstance(node, list):
        return set().union(*map(find_targets, node))
    return set()


def get_state_shapes(model):
    return {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
