"""Config keys and defaults, typed access to YAML and lazy configs, and auto-configuration.

Only the keys are imported here: `modeling` reads them, while the adapters import `modeling`.
"""

from .defaults import DEFAULTS, add_erpn_config, to_kwargs

__all__ = ["DEFAULTS", "add_erpn_config", "to_kwargs"]
