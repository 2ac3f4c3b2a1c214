"""The base class of modules whose state is fitted without gradients."""

from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..checkpoint.migrations import CHECKPOINT_FORMAT_VERSION, check_format_version


class FittedState(nn.Module):
    """A module that loads either all of its tensors from a checkpoint or none.

    Detectron2's checkpointer skips a tensor whose shape has changed and only warns, which would
    leave a module marked as fitted and filled with zeros. `format_version` is a scalar, so it is
    never skipped, and shows that the other tensors must be present.

    Args:
        config_keys: the config keys that determine the tensors' shapes, for error messages.
    """

    format_version: Tensor
    config_buffer_names: tuple[
        str, ...
    ] = ()  # buffers computed from the config; a checkpoint must match

    def __init__(self, config_keys: str) -> None:
        super().__init__()
        self._config_keys = config_keys
        self.register_buffer("format_version", torch.tensor(CHECKPOINT_FORMAT_VERSION))
        self.is_newly_loaded = False

    def detect_fine_tuning_start(self) -> bool:
        """Return True once, if a checkpoint was loaded and the iteration is 0, so not resumed."""
        was_loaded, self.is_newly_loaded = self.is_newly_loaded, False
        return was_loaded and get_event_storage().iter == 0

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        expected = self.state_dict(prefix=prefix)
        if any(key in state for key in expected):
            version = int(state.get(f"{prefix}format_version", CHECKPOINT_FORMAT_VERSION))
            source = f"The checkpoint's {type(self).__name__}"
            check_format_version(version, CHECKPOINT_FORMAT_VERSION, source)
            mismatched_keys = [
                key
                for key, tensor in expected.items()
                if key not in state or state[key].shape != tensor.shape
            ] or [
                key
                for key in (prefix + name for name in self.config_buffer_names)
                if not torch.allclose(state[key].to(expected[key]), expected[key])
            ]
            if mismatched_keys:
                raise ValueError(
                    f"The checkpoint does not match {type(self).__name__}: "
                    f"{', '.join(mismatched_keys)} missing or different. Use the "
                    f"{self._config_keys} that it was trained with."
                )
            self.is_newly_loaded = True
        super()._load_from_state_dict(state, prefix, *args)
