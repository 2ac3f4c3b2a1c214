"""The default training recipe: AdamW, cosine decay, weight averaging and jitter."""

import math

from . import heuristics
from .adapter import ConfigAdapter
from .settings import Settings

ADAMW = "ADAMW"
COSINE_SCHEDULE = "WarmupCosineLR"

_LEARNING_RATE = 0.001  # at a batch size of 2
_MAX_LEARNING_RATE = 0.002
_WEIGHT_DECAY = 0.05
_BACKBONE_MULTIPLIER = 0.05
_AVERAGING_FRACTION = 0.05
_MIN_JITTER_EPOCHS = 10


def uses_recipe(config: ConfigAdapter) -> bool:
    """Return whether `config` names AdamW, or leaves the optimizer and its settings open.

    A learning rate that is set without an optimizer is for SGD. So is a built-in config's own,
    such as the paper's, unless it is that of Detectron2's COCO schedule.
    """
    if config.optimizer:
        return config.optimizer.upper() == ADAMW
    sgd_settings = Settings.optimizer, Settings.learning_rate, Settings.momentum, Settings.nesterov
    return (
        not config.explicit_settings.intersection(sgd_settings)
        and config.learning_rate == heuristics.MAX_LEARNING_RATE
    )


def apply_recipe(config: ConfigAdapter) -> None:
    """Set the optimizer, the schedule and the averaging, except where the user gave a value."""
    config.set_default(Settings.optimizer, ADAMW)
    learning_rate = min(_LEARNING_RATE * math.sqrt(config.batch_size / 2), _MAX_LEARNING_RATE)
    config.set_default(Settings.learning_rate, round(learning_rate, 5))
    config.set_default(Settings.weight_decay, _WEIGHT_DECAY)
    # A randomly initialized backbone has nothing to preserve.
    config.set_default(
        Settings.backbone_multiplier, _BACKBONE_MULTIPLIER if config.weights else 1.0
    )
    config.set_default(Settings.weight_averaging, _AVERAGING_FRACTION)
    config.set_default(Settings.keep_best, True)
    if Settings.milestone_fractions not in config.explicit_settings:
        config.set_default(Settings.lr_schedule, COSINE_SCHEDULE)


def configure_jitter(config: ConfigAdapter, image_count: int) -> None:
    """Enable jitter for a long schedule, unless it would defeat the feature cache."""
    has_cache = config.device == "cpu" and config.freeze_at == 5
    is_long = config.max_iter * config.batch_size >= _MIN_JITTER_EPOCHS * image_count
    config.set_default(Settings.jitter, is_long and not has_cache)
