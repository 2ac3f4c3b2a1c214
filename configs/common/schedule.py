"""SGD on Detectron2's 1x schedule, and the options that `lazyconfig_train_net` reads."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import MultiStepParamScheduler

optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0),
    lr=0.02,
    momentum=0.9,
    weight_decay=0.0001,
)

# The milestones are relative to the last one, and the warmup length is a fraction, so both scale
# with `train.max_iter`.
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[60000, 80000, 90000]),
    warmup_length=1000 / 90000,
    warmup_factor=0.001,
)

train = {
    "output_dir": "./output",
    "init_checkpoint": "",
    "max_iter": 90000,
    "device": "cuda",
    "seed": -1,
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
    "checkpointer": {"period": 5000},
    "eval_period": 0,
    "log_period": 20,
}
