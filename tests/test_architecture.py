"""The rules of docs/architecture.md that imports and names can show."""

import ast
import importlib.util
import itertools

import pytest
import torch

from erpn_d2.d2_compat import HAS_TORCHSCRIPT
from tests.helpers import ROOT

# A module may import only from its own entry and from later ones. The longest prefix counts.
IMPORT_ORDER = [
    "cli",
    "comparison",
    "engine",
    "deployment",
    "inference",
    "run_directory",
    "report",
    "plugin",
    "model_zoo",
    "adaptation",
    "config",
    "solver",
    "modeling",
    "config.defaults",
    "evaluation",
    "checkpoint",
    "data",
    "svm",
    "layers",
    "utils",
    "d2_compat",
]
SOURCE_FILES = sorted((ROOT / "erpn_d2").rglob("*.py"))


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def list_imports(path):
    """Return the absolute dotted name of everything that the file imports with `from`."""
    package = get_module_name(path).rpartition(".")[0]
    return [
        importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        + f".{alias.name}"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]


def get_rank(name):
    name = name.removeprefix("erpn_d2.")
    if name.removeprefix("config.") in ("DEFAULTS", "add_erpn_config", "to_kwargs", "__init__"):
        name = "config.defaults"
    prefixes = [prefix for prefix in IMPORT_ORDER if f"{name}.".startswith(f"{prefix}.")]
    return IMPORT_ORDER.index(max(prefixes, key=len))


def test_imports_follow_layer_order():
    violations = [
        (get_module_name(path), name)
        for path in SOURCE_FILES
        if not get_module_name(path).startswith("erpn_d2.__")
        for name in list_imports(path)
        if name.startswith("erpn_d2.")
        and name != "erpn_d2.__version__"
        and get_rank(name) < get_rank(get_module_name(path))
    ]
    assert not violations


def test_modeling_does_not_import_cpu_kernels():
    imports = [list_imports(path) for path in SOURCE_FILES if "modeling" in path.parts]
    names = list(itertools.chain(*imports))
    assert names and not [name for name in names if name.startswith("erpn_d2.layers.cpu")]


def test_only_d2_compat_imports_private_detectron2_names():
    modules = {
        get_module_name(path)
        for path in SOURCE_FILES
        if "comm._" in path.read_text()
        or any(name.startswith("detectron2.") and "._" in name for name in list_imports(path))
    }
    assert modules == {"erpn_d2.d2_compat"}


@pytest.mark.skipif(HAS_TORCHSCRIPT, reason="this torch has TorchScript")
@pytest.mark.parametrize("function_name", ["script", "trace", "save", "load"])
def test_torchscript_error_names_alternatives(function_name):
    with pytest.raises(RuntimeError, match=rf"torch.jit.{function_name} .*ONNX.*torch<2.16"):
        getattr(torch.jit, function_name)(torch.nn.Identity())
