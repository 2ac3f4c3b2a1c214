"""Format versions, and the conversions from what earlier releases stored.

To change a format, increase its version, convert from the previous one here, and
add fixtures that the previous release wrote to `tests/compatibility`.
"""

from typing import Any

import torch
import yaml
from torch import Tensor, nn

from ..layers.instance_norm import InstanceNorm

RUN_FORMAT_VERSION = 4  # `format_version` in run.json
REQUEST_FORMAT_VERSION = 2  # `format_version` in a comparison's request.json
CHECKPOINT_FORMAT_VERSION = 1  # the `format_version` buffer of the anchor generator and the refiner

type RunRecord = dict[str, Any]

# The `config_digest` of each preset in format version 1, with conda-forge's Detectron2.
_PRESETS_BY_DIGEST_V1 = {
    "5bf96163b49f04e3a648fb48f9cf68b9beb2567bcc95cbe47791421531f9655f": "erpn_R_18.yaml",
    "609537af3e190ce844df0dc946fda300e0fb4e74c7620bdf355c64938cc6a738": "erpn_R_50.yaml",
    "cfee5956ed29ac5fe81bee1c4672fe13a7470e9083d4390505145df5139039e5": "erpn_VGG16.yaml",
    "6978b1fe9ac0ac3f6800ad95df1edaa7915105ebd6abb979e8092fb499965684": "erpn_a_VGG16.yaml",
    "f32dfe7f5955ff68fd1d06c2b67eda7ac7bf990aa73b5089ccccb8ed9f4dee4f": "erpn_b_VGG16.yaml",
    "429410af7855c8ed62487946cb30f207229842837bc3300d86bb08c5c91876bb": "faster_rcnn_VGG16.yaml",
    "e72fba92c562de38028e7fff0b7c77eb723f700f56e96cb179ada5a840f2e27e": "erpn_VGG16.py",
    "bf02ab6f803665f433e15b0b061e483818758fc78978f7f3f9993857e0f48c80": "erpn_a_VGG16.py",
    "8b65e990b58a301a1593e520c89b215e8dff66cdcd4120ab8509d4725bff8c6f": "erpn_b_VGG16.py",
    "8b617e6e071931840938b2585c9dd74e8441b5e10bff33e5936e4fb23acd6b41": "faster_rcnn_VGG16.py",
    "3a7022060ff61d15948fd11201b3cc6617f44f5cac97a5a35ca0d71cc8bcb2ee": "erpn_R_18.py",
    "2ca4d45f2f6c070785a4da1d4369bf676b7471733d9446059b6ed3ea9130b72a": "erpn_R_50.py",
}


def migrate_run_record(record: RunRecord, version: int) -> RunRecord:
    """Convert the contents of a `run.json` from `version` to `RUN_FORMAT_VERSION`, in memory."""
    if version < 3:
        # The digest cannot be recomputed, because configs now have other keys and values. A
        # preset's becomes its file name. Any other becomes "", which is not compared.
        digest = str(record.get("config_digest"))
        name = digest if digest in _PRESETS_BY_DIGEST_V1.values() else ""
        record = record | {"config_digest": _PRESETS_BY_DIGEST_V1.get(digest, name)}
    return record


def get_comparison_overrides(request: dict[str, Any]) -> list[str]:
    """Return the overrides under which the presets resume a comparison's `request.json`.

    Version 1, which has no "format_version", trained with SGD and an instance norm in the head,
    and without background images.
    """
    if "format_version" in request:
        return []
    norm = yaml.safe_load(request["config"])["MODEL"]["DFPN"]["NORM"]
    return [
        *("MODEL.DFPN.NORM", norm, "MODEL.ERPN.HEAD.NORM", "IN", "SOLVER.OPTIMIZER", "SGD"),
        *("DATALOADER.FILTER_EMPTY_ANNOTATIONS", "True"),
    ]


def add_identity_input_transform(
    backbone: nn.Module, state_dict: dict[str, Tensor], prefix: str, *args: Any
) -> None:
    """A load pre-hook. A `TimmTrunk` that was stored without an input transform had none."""
    state_dict.setdefault(f"{prefix}input_scale", torch.ones(3, 1, 1))
    state_dict.setdefault(f"{prefix}input_shift", torch.zeros(3, 1, 1))


def restore_instance_norms(
    module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *args: Any
) -> None:
    """A load pre-hook that replaces each batch norm that is an instance norm in `state_dict`.

    A config that is based on a preset does not name the norm that its checkpoints were trained
    with. The replacement shares the parameters, so an existing optimizer stays valid.
    """
    for name, conv in list(module.named_modules(prefix=prefix.removesuffix("."))):
        batch_norm = getattr(conv, "norm", None)
        if isinstance(batch_norm, nn.BatchNorm2d) and f"{name}.norm.groups" in state_dict:
            conv.norm = InstanceNorm(batch_norm.num_features).to(batch_norm.weight.device)
            conv.norm.weight, conv.norm.bias = batch_norm.weight, batch_norm.bias


def check_format_version(version: int, max_version: int, source: object) -> None:
    """Raise ValueError unless this release reads `version`. `source` names the file or tensor."""
    if not 1 <= version <= max_version:
        raise ValueError(
            f"{source} has format version {version}, but this erpn_d2 reads versions up to "
            f"{max_version}. Upgrade erpn_d2."
        )
