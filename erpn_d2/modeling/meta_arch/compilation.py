"""`torch.compile` with a bounded number of graphs, CUDA graph replay, and an eager fallback."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...layers.kernel_check import summarize_error
from ...layers.nms import supports_triton_nms
from ...layers.roi_align import supports_triton_roi_align

logger = logging.getLogger("detectron2.erpn")

BACKEND: Any = "inductor"

# Number of calls with new input shapes that run eagerly before a dynamic-shape graph is compiled,
# so that a final partial batch causes no compilation.
EAGER_CALL_LIMIT = 8
MAX_CUDA_GRAPH_COUNT = 512  # each input shape records a graph, which is never freed
_RECOMPILE_LIMIT = 32  # torch counts the graphs of all models in the process together
_REPLAY_LOCK = threading.RLock()


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether capture is possible: the Triton kernels' fallbacks would synchronize."""
    return (
        device.type == "cuda"
        and supports_triton_nms(device)
        and supports_triton_roi_align(device)
        and not torch.are_deterministic_algorithms_enabled()
    )


@contextlib.contextmanager
def begin_graph_step(model: Any) -> Iterator[None]:
    """Enclose one forward pass, whose CUDA graphs overwrite the outputs of the previous pass."""
    if not (model.is_compiled and supports_cuda_graphs(model.device)):
        yield
        return
    with _REPLAY_LOCK:
        # Gradients are graph outputs too, and a loop may accumulate them over several passes.
        if any(parameter.grad is not None for parameter in model.roi_heads.parameters()):
            for parameter in model.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()
        yield


class CompiledFunction:
    """Compiles `function(module, *inputs)` for the first input shapes, then with dynamic shapes.

    If compilation fails, one warning is logged and `function` runs eagerly from then on.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.has_failed = False
        self._first_shapes: dict[bool, tuple[torch.Size, ...]] = {}  # keyed by `module.training`
        self._dynamic_shapes: set[tuple[torch.Size, ...]] = set()
        self._miss_count = 0
        self._compiled: dict[torch.device, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.function,)

    def __call__(self, module: nn.Module, *inputs: Any) -> Any:
        # PreciseBN's passes, and inference with gradients, would each need separate graphs.
        if self.has_failed or module.training != torch.is_grad_enabled() or torch.jit.is_tracing():
            return self.function(module, *inputs)
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes != self._first_shapes.setdefault(module.training, shapes):
            if not self._admit_dynamic_shapes(shapes, tensors[0].device):
                return self.function(module, *inputs)
            _mark_dynamic_dims(tensors, is_batch_dynamic=not module.training)
        try:
            with _patch_compiler_config(), _disable_unsound_fusion(tensors[0].device):
                return self._get_compiled(tensors[0].device)(module, *inputs)
        except Exception as error:
            failure = error
        outputs = self.function(module, *inputs)  # an error in the model itself is raised here
        self.has_failed = True
        logger.warning(
            "torch.compile failed, so the model runs eagerly: %s", _summarize_cause(failure)
        )
        return outputs

    def _admit_dynamic_shapes(self, shapes: tuple[torch.Size, ...], device: torch.device) -> bool:
        self._miss_count += 1
        if len(self._dynamic_shapes) < MAX_CUDA_GRAPH_COUNT:
            self._dynamic_shapes.add(shapes)
        is_within_limit = shapes in self._dynamic_shapes or not supports_cuda_graphs(device)
        return self._miss_count > EAGER_CALL_LIMIT and is_within_limit

    def _get_compiled(self, device: torch.device) -> Callable[..., Any]:
        if device not in self._compiled:
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # boxes need float32
            options: Any = {
                "triton.cudagraphs": supports_cuda_graphs(device),
                "triton.cudagraph_dynamic_shape_warn_limit": None,
                # Timing several variants of each small kernel would lengthen the compilation.
                "triton.autotune_pointwise": False,
            }
            self._compiled[device] = torch.compile(
                self.function,
                fullgraph=True,
                dynamic=False,
                backend=BACKEND,
                options=options if BACKEND == "inductor" else None,
            )
        return self._compiled[device]


def set_forward_compiled(module: nn.Module, enabled: bool) -> None:
    """Enable or disable compilation of `module.forward`. The state_dict keys are unchanged."""
    vars(module).pop("forward", None)
    if enabled:
        module.forward = functools.partial(CompiledFunction(type(module).forward), module)


def disable_compilation(model: nn.Module) -> None:
    """Disable compilation of any Detectron2 model that supports it."""
    if set_compiled := getattr(model, "set_compiled", None):
        set_compiled(False)


@functools.cache
def warn_not_compiled(meta_architecture: str) -> None:
    """Warn, once per name, that the compile option does not apply to `meta_architecture`."""
    logger.warning(
        "Only RCNNWithProposals can be compiled, so this %s runs eagerly.", meta_architecture
    )


def _mark_dynamic_dims(tensors: list[Tensor], is_batch_dynamic: bool) -> None:
    """Mark all variable dimensions at once: torch would recompile when each one first changes."""
    for tensor in filter(Tensor.dim, tensors):
        dims = [0] * is_batch_dynamic + {3: [1], 4: [2, 3]}.get(tensor.dim(), [])
        torch._dynamo.maybe_mark_dynamic(tensor, dims)


@contextlib.contextmanager
def _patch_compiler_config() -> Iterator[None]:
    # DDP's graph splitting would break the single graph. A lazily compiled backward pass would
    # fail outside the eager fallback.
    with (
        torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, optimize_ddp=False),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def _disable_unsound_fusion(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Before torch 2.15, Inductor's C++ backend may read a scatter's result before the scatter.

    It loses that dependency, silently, when it fuses loops of different ranks.
    """
    if device.type != "cpu" or torch.__version__ >= "2.15":
        return contextlib.nullcontext()
    scheduling = "torch._inductor.codegen.cpp.CppScheduling"
    return mock.patch(f"{scheduling}._can_fuse_nodes_with_compatible_ranges", lambda *_: False)


def _summarize_cause(error: Exception) -> str:
    return summarize_error(getattr(error, "inner_exception", error))
