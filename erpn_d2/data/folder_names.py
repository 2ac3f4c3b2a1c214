"""Dataset names of the form `folder:PATH@SPLIT`, which are registered on first lookup."""

from detectron2.data import DatasetCatalog

from .catalog import register_splits

_SCHEME = "folder:"


def register_folder_name(name: str) -> None:
    """Register all splits of PATH if `name` is an unregistered `folder:PATH@SPLIT`.

    Args:
        name: any dataset name. Names without the `folder:` prefix are ignored.
    """
    if name in DatasetCatalog or not str(name).startswith(_SCHEME):
        return
    path, _, split = name.removeprefix(_SCHEME).rpartition("@")
    if not path:
        raise ValueError(f"Expected a dataset name of the form {_SCHEME}PATH@SPLIT, got {name!r}")
    prefix = f"{_SCHEME}{path}@"
    splits = [key.removeprefix(prefix) for key in DatasetCatalog if key.startswith(prefix)]
    splits = splits or list(register_splits(prefix, path))
    if split not in splits:
        raise ValueError(f"{path} has no split {split!r}; available splits: {', '.join(splits)}")
