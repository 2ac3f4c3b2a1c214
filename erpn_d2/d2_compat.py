"""Every patch to Detectron2, and every use of its private names.

Overriding a protected method in a subclass, such as `_forward_box`, is Detectron2's own extension
mechanism and stays with the subclass. This module must be imported before Detectron2's
subpackages, so it imports them inside its functions.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import IO, Any

import torch

# torch 2.16 removed TorchScript.
HAS_TORCHSCRIPT = torch.__version__ < "2.16"
COLOR_FORMATS = ("RGB", "BGR", "YUV-BT.601")  # the three-channel values of INPUT.FORMAT


def patch_torchscript() -> None:
    """Make Detectron2 and fvcore importable without TorchScript. Both script at import time."""
    if not HAS_TORCHSCRIPT:
        jit = vars(torch.jit)
        jit["script"] = _return_unscripted
        for name in "trace", "save", "load":
            jit[name] = functools.partial(_raise_torchscript_removed, name)


def _return_unscripted[T](target: T, *args: Any, **kwargs: Any) -> T:
    if isinstance(target, torch.nn.Module):  # its caller expects a ScriptModule
        _raise_torchscript_removed("script")
    return target


def _raise_torchscript_removed(function_name: str, /, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"torch.jit.{function_name} does not exist in torch {torch.__version__}, which removed "
        "TorchScript. Export to ONNX with `erpn export`, or install torch<2.16."
    )


def disable_iopath_telemetry() -> None:
    """iopath 0.1.9 prints a harmless traceback from its telemetry on first use."""
    from detectron2.utils.file_io import PathManager
    from iopath.common.file_io import g_pathmgr

    PathManager.set_logging(False)
    g_pathmgr.set_logging(False)


def replace_builtin_voc_loader(load_records: Callable[[str], list[dict[str, Any]]]) -> None:
    """Load each built-in `voc_*` dataset with `load_records(name)`.

    The loader in conda-forge's build uses `np.str`, which NumPy has removed.
    """
    from detectron2.data import DatasetCatalog

    for name, loader in list(DatasetCatalog.items()):
        if getattr(loader, "__module__", "") == "detectron2.data.datasets.pascal_voc":
            DatasetCatalog[name] = functools.partial(load_records, name)


def add_catalog_lookup_hook(register_dataset: Callable[[str], None]) -> None:
    """Call `register_dataset(name)` before each lookup in `DatasetCatalog` or `MetadataCatalog`."""
    from detectron2.data import DatasetCatalog, MetadataCatalog

    get_registered_records, get_registered_metadata = DatasetCatalog.get, MetadataCatalog.get

    def get_records(name: str) -> Any:
        register_dataset(name)
        return get_registered_records(name)

    def get_metadata(name: str) -> Any:
        # DefaultPredictor looks up the test set's metadata, also on machines without the data.
        with contextlib.suppress(FileNotFoundError):
            register_dataset(name)
        return get_registered_metadata(name)

    DatasetCatalog.get, MetadataCatalog.get = get_records, get_metadata


def add_local_path_hook(resolve_name: Callable[[str], str]) -> None:
    """Pass each path through `resolve_name` before `PathManager.get_local_path` resolves it.

    A `PathHandler` would take over every path that starts with the name.
    """
    from detectron2.utils.file_io import PathManager

    get_local_path = PathManager.get_local_path

    def get_resolved_path(path: str, *args: Any, **kwargs: Any) -> str:
        return get_local_path(resolve_name(path), *args, **kwargs)

    PathManager.get_local_path = get_resolved_path


def add_image_reader(read_image: Callable[[str], Any]) -> None:
    """Let the mappers decode color inputs with `read_image`, unless it returns None.

    Other formats stay with Detectron2, because it reads label maps with them.
    """
    from detectron2.data import DatasetMapper, detection_utils

    read_builtin = detection_utils.read_image

    @functools.wraps(read_builtin)
    def read_with_plugin(file_name: str, format: str | None = None) -> Any:
        if format in COLOR_FORMATS and (image := read_image(file_name)):
            return detection_utils.convert_PIL_to_numpy(image, format)
        return read_builtin(file_name, format)

    detection_utils.read_image = read_with_plugin
    # Unpickling this reference makes a spawned loader worker import the plugin.
    DatasetMapper.__getstate__ = lambda mapper: {**vars(mapper), "_read_image": read_image}


def add_checkpoint_hook(check_weights: Callable[[torch.nn.Module, dict[str, Any]], None]) -> None:
    """Call `check_weights(model, state_dict)` before a `DetectionCheckpointer` loads weights."""
    from detectron2.checkpoint import DetectionCheckpointer

    load_model = DetectionCheckpointer._load_model

    def check_and_load(checkpointer: Any, checkpoint: dict[str, Any]) -> Any:
        check_weights(checkpointer.model, checkpoint["model"])
        return load_model(checkpointer, checkpoint)

    DetectionCheckpointer._load_model = check_and_load


def get_default_cfg() -> Any:
    """Return the `CfgNode` that `get_cfg()` clones."""
    from detectron2.config import defaults

    return defaults._C


def parse_cfg_value(text: str) -> Any:
    """Parse `text` as `CfgNode.merge_from_list` does."""
    from detectron2.config import CfgNode

    return CfgNode._decode_cfg_value(text)


def load_yaml_with_base(path: str, open_file: Callable[[str], IO[str]]) -> dict[str, Any]:
    """Call `CfgNode.load_yaml_with_base`, opening the file and each `_BASE_` with `open_file`."""
    from detectron2.config import CfgNode

    node_class: Any = type("CfgNode", (CfgNode,), {"_open_cfg": staticmethod(open_file)})
    return node_class.load_yaml_with_base(path, allow_unsafe=True)


def get_target_name(target: Any) -> str:
    """Return the shortest import path of a class or function, as `LazyConfig.save` writes it."""
    from detectron2.utils.registry import _convert_target_to_string

    return _convert_target_to_string(target)


def set_local_process_group(group: Any) -> None:
    """Set the group of this machine's processes, which only `launch()` does in Detectron2."""
    from detectron2.utils import comm

    comm._LOCAL_PROCESS_GROUP = group


def release_process_groups() -> None:
    """Drop Detectron2's references to process groups, so that their threads can stop."""
    from detectron2.utils import comm

    set_local_process_group(None)
    comm._get_global_gloo_group.cache_clear()


patch_torchscript()
