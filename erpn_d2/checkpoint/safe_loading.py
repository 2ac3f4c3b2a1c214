"""Reading untrusted configs and weights without executing code from them."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.utils.registry import locate
from omegaconf.errors import InterpolationKeyError

MAX_TEXT_BYTES = 16 * 2**20
MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 20_000

_ALLOWED_TARGET_NAMES = re.compile(
    r"(detectron2|erpn_d2|fvcore\.common|torch\.(nn|optim))(\.[^\W_]\w*)+"
)
# The classes of these modules only build layers, transforms, optimizers and schedulers.
_ALLOWED_CLASS_MODULES = re.compile(
    r"detectron2\.(layers|modeling(?!\.mmdet)|solver|data\.(transforms|samplers|dataset_mapper))"
    r"|erpn_d2\.(modeling|svm|solver\.optimizer|data\.(box_sizes|jitter))"
    r"|fvcore\.common\.param_scheduler|torch\.(nn\.modules|optim)"
)
_ALLOWED_FUNCTIONS = {
    "ResNet.make_default_stages",
    "ResNet.make_stage",
    "build_detection_test_loader",
    "build_detection_train_loader",
    "get_default_optimizer_params",
    "get_detection_dataset_dicts",
    "get_parameter_groups",
}
_PICKLED_TYPES = {"OrderedDict", "_reconstruct", "_frombuffer", "dtype", "ndarray", "scalar"}


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def iter_config_items(tree: Any, source: object) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every node. `source` is for error messages.

    The count is limited, because YAML aliases can expand a small file exponentially.
    """
    pending, count = [("", tree)], 0
    while pending:
        key, value = pending.pop()
        yield key, value
        if isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
            if (count := count + len(value)) > MAX_CONFIG_VALUES:
                raise ValueError(f"{source} expands to more than {MAX_CONFIG_VALUES} values")
            for name in value if isinstance(value, Mapping) else range(len(value)):
                with suppress(InterpolationKeyError):  # a reference to a missing key has no value
                    pending.append((f"{key}.{name}".lstrip("."), value[name]))


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep only the last value of a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise yaml.YAMLError(
                        f"{key.value} is on lines {lines[key.value]} and {line}. Merge the two."
                    )
                lines[key.value] = line
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a config without Python tags or OmegaConf resolvers."""
    try:
        tree = yaml.load(read_text(path, MAX_CONFIG_BYTES), _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise ValueError(f"{path} is not a config: it has no keys")
    for key, value in iter_config_items(tree, path):
        # OmegaConf's resolvers read the environment and build new nodes.
        if isinstance(value, str) and "${" in value and not re.fullmatch(r"\$\{[\w.]+\}", value):
            raise ValueError(f"{path}: {key} may only refer to another key, got {value!r}")
    return tree


def check_targets(node: Any, source: object) -> None:
    """Raise ValueError if a `_target_` under `node` is not on the allowlist."""
    for key, value in iter_config_items(node, source):
        if key.rpartition(".")[2] == "_target_" and not _is_allowed_target(value):
            raise ValueError(
                f"{source} would call {value}, which is not a model, data or solver class of "
                "Detectron2 or erpn_d2. If you trust its author, pass --trust (trust=True)."
            )


def _is_allowed_target(name: Any) -> bool:
    if not isinstance(name, str) or not _ALLOWED_TARGET_NAMES.fullmatch(name):
        return False
    try:
        target = locate(name)
    except ImportError:
        return False
    module = str(getattr(target, "__module__", ""))
    if isinstance(target, type):
        return bool(_ALLOWED_CLASS_MODULES.match(module))
    is_allowed_function = getattr(target, "__qualname__", "") in _ALLOWED_FUNCTIONS
    return is_allowed_function and module.startswith(("detectron2.", "erpn_d2.solver."))


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load a torch checkpoint onto the CPU, with `weights_only`, after verifying its checksums."""
    try:
        _verify_checksums(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot load {path}: it is corrupt, {error}") from error
    except Exception as error:  # a corrupt pickle can raise nearly anything
        raise ValueError(
            f"Cannot load {path}: it is corrupt, or contains more than tensors and plain values"
        ) from error
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} is not a checkpoint")
    return checkpoint


def _verify_checksums(path: str | Path) -> None:
    """`torch.load` ignores them. torch's legacy format has none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # After torch.serialization.set_crc32_options(False), each checksum is 0.
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"the checksum of {name} is wrong")


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = module.split(".")[0] in ("numpy", "collections") and name in _PICKLED_TYPES
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def check_pickle(path: str) -> None:
    """Raise ValueError unless a `.pkl` file of weights or proposals contains only arrays."""
    with open(path, "rb") as file:
        try:
            _ArrayUnpickler(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path} is not a pickle of plain arrays: {error}") from None
