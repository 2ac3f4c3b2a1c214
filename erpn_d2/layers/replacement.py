"""Replacing modules with instances of other classes that share their state."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn


def replace_modules(
    root: nn.Module, select_class: Callable[[nn.Module], type[nn.Module] | None]
) -> nn.Module:
    """Replace modules in place, without running a constructor or consuming random numbers.

    A replacement shares the parameters, buffers, submodules and hooks of its original, and has
    its position in the parent. A module that is referenced twice gets one replacement.

    Args:
        root: the module tree to modify.
        select_class: returns the class of a module's replacement, or None to keep the module.
            The class must need no attribute that the original lacks.

    Returns:
        `root`, or its replacement.
    """
    modules = list(root.modules())
    replacements = {
        module: _convert_module(module, new_class)
        for module in modules
        if (new_class := select_class(module)) is not None
    }
    for module in modules:
        _update_references(vars(replacements.get(module, module)), replacements)
    return replacements.get(root, root)


def _convert_module(module: nn.Module, new_class: type[nn.Module]) -> nn.Module:
    replacement = new_class.__new__(new_class)
    vars(replacement).update(vars(module))
    # Unlike other hooks, these hold a weak reference to their module.
    hook: Any
    for hook in replacement._load_state_dict_pre_hooks.values():
        if hook.with_module:
            hook.module = weakref.ref(replacement)
    return replacement


def _update_references(value: Any, replacements: dict[nn.Module, nn.Module]) -> Any:
    """Also search plain containers: Detectron2's FPN calls its layers through Python lists."""
    if isinstance(value, nn.Module):
        return replacements.get(value, value)
    if type(value) is tuple:
        return tuple(_update_references(item, replacements) for item in value)
    if type(value) in (list, dict, OrderedDict):
        for key, item in list(enumerate(value) if isinstance(value, list) else value.items()):
            value[key] = _update_references(item, replacements)
    return value
