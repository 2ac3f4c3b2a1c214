"""What `import erpn_d2` does: patch Detectron2, and fill its registries and catalogs."""

from . import d2_compat  # first: on torch 2.16, Detectron2 cannot be imported without it

# isort: split
from . import model_zoo, modeling, svm
from .adaptation import adapt
from .checkpoint.shipped import resolve_weights_name
from .config import add_erpn_config
from .data.catalog import register_dataset, register_from_environment
from .data.folder_names import register_folder_name
from .data.formats.voc import load_builtin_voc_split
from .data.images import read_image_for_mapper
from .evaluation import ProposalRecallEvaluator, build_evaluator
from .modeling.backbone.imagenet_checks import check_imagenet_model

__all__ = [
    "ProposalRecallEvaluator",
    "adapt",
    "add_erpn_config",
    "build_evaluator",
    "model_zoo",
    "modeling",
    "register_dataset",
    "svm",
]

d2_compat.disable_iopath_telemetry()
d2_compat.replace_builtin_voc_loader(load_builtin_voc_split)
d2_compat.add_catalog_lookup_hook(register_folder_name)
d2_compat.add_local_path_hook(resolve_weights_name)
d2_compat.add_image_reader(read_image_for_mapper)
d2_compat.add_checkpoint_hook(check_imagenet_model)
register_from_environment()
