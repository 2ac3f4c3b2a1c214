"""Programs built on the public API. Run them from the checkout with `python -m projects.NAME`."""

# On torch 2.16, the plugin must be imported before Detectron2. Only this name of the plugin exists
# yet if its import of Detectron2 loads a project as DETECTRON2_ENV_MODULE.
from erpn_d2 import setup_environment  # noqa: F401
