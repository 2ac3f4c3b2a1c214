"""AdamW with cosine decay, as `erpn train` selects it for a batch size of 8 or more."""

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from erpn_d2.solver import ClippedAdamW, get_parameter_groups

optimizer = L(ClippedAdamW)(
    params=L(get_parameter_groups)(base_lr="${..lr}", backbone_multiplier=0.05),
    lr=0.002,
    weight_decay=0.05,
    max_gradient_norm=1.0,
)

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_length=1000 / 90000,
    warmup_factor=0.001,
)
