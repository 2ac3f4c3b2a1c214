import ast
import importlib

from projects.common import ROOT

PUBLIC_MODULES = {
    "erpn_d2",
    "erpn_d2.adaptation",
    "erpn_d2.comparison",
    "erpn_d2.data",
    "erpn_d2.deployment",
    "erpn_d2.engine",
    "erpn_d2.engine.configs",
    "erpn_d2.evaluation.bootstrap",
    "erpn_d2.modeling",
    "erpn_d2.report",
    "erpn_d2.svm",
}


def list_plugin_imports(path):
    """Return (module, name) pairs. The name is None for `import module`, which exposes all."""
    imports = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imports += [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imports += [(node.module, alias.name) for alias in node.names]
    return [(module, name) for module, name in imports if module.split(".")[0] == "erpn_d2"]


def is_public(module, name):
    return module in PUBLIC_MODULES and name in importlib.import_module(module).__all__


def test_projects_import_only_public_names():
    imports = [
        (str(path.relative_to(ROOT)), module, name)
        for path in (ROOT / "projects").rglob("*.py")
        for module, name in list_plugin_imports(path)
    ]
    assert ("projects/protocol.py", "erpn_d2.engine", "train") in imports
    assert [(path, *target) for path, *target in imports if not is_public(*target)] == []
