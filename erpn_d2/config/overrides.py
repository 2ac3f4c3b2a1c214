"""Applying command-line overrides and options to a config."""

from collections.abc import Sequence
from typing import Any

from ..utils.checks import check_int_range
from .adapter import ConfigAdapter
from .settings import Setting, Settings

_RESERVED_SETTINGS: dict[Setting[Any], str] = {
    Settings.output_directory: "--output",
    Settings.train_datasets: "DATA and --train-split",
    Settings.test_datasets: "DATA and --split",
}


def apply_overrides(
    config: ConfigAdapter,
    overrides: Sequence[Any],
    max_iter: int | None = None,
    device: str | None = None,
    compile: bool | None = None,
) -> set[Setting[Any]]:
    """Apply overrides and options. A changed `max_iter` rescales the warmup and the milestones.

    Args:
        overrides: as in `ConfigAdapter.merge_overrides`.
        max_iter, device, compile: `--steps`, `--device` and `--compile`; None if not given.
    Returns:
        The settings that the overrides and options gave.
    """
    previous_max_iter = config.max_iter
    previous_fractions: dict[Setting[Any], Any] = {
        Settings.warmup_fraction: config.warmup_fraction,
        Settings.milestone_fractions: config.milestone_fractions,
    }
    overridden = config.merge_overrides(overrides)
    for setting in overridden & _RESERVED_SETTINGS.keys():
        raise ValueError(
            f"{config.keys[setting]} cannot be overridden: use {_RESERVED_SETTINGS[setting]}."
        )
    options: list[tuple[str, Setting[Any], Any]] = [
        ("--steps", Settings.max_iter, max_iter),
        ("--device", Settings.device, device),
        ("--compile", Settings.compile, compile),
    ]
    for option, setting, value in options:
        if value is None:
            continue
        if setting in overridden and config.get_value(setting) != value:
            raise ValueError(
                f"{option} ({value}) conflicts with {config.keys[setting]} "
                f"({config.get_value(setting)}). Pass only one of them."
            )
        config.set_value(setting, value)
        config.explicit_settings.add(setting)
        overridden.add(setting)
    check_int_range(config.keys[Settings.max_iter], config.max_iter)
    if config.max_iter != previous_max_iter:
        for setting in previous_fractions.keys() - overridden:
            config.set_value(setting, previous_fractions[setting])
    return overridden
