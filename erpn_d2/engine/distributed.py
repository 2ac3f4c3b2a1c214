"""Distributed training and evaluation under torchrun."""

import atexit
import gc
import os

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn

from ..d2_compat import release_process_groups, set_local_process_group
from ..utils.devices import resolve_device


def init_distributed(device: str) -> None:
    """Join torchrun's process group. Detectron2's `launch` cannot do that without CUDA."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    is_gpu = torch.device(device).type == "cuda"
    if is_gpu:
        if device != "cuda":
            raise ValueError(
                f"Under torchrun each process selects its GPU, so the device must be cuda, got "
                f"{device}."
            )
        torch.cuda.set_device(resolve_device(f"cuda:{os.environ['LOCAL_RANK']}"))
    dist.init_process_group("nccl" if is_gpu else "gloo")
    set_local_process_group(dist.new_subgroups(int(os.environ["LOCAL_WORLD_SIZE"]))[0])
    atexit.register(destroy_distributed)  # not earlier: a program may train several models


def destroy_distributed() -> None:
    """Destroy the process groups. Their threads could otherwise abort the interpreter at exit."""
    release_process_groups()
    gc.collect()  # a finished trainer's model references the group too
    if dist.is_initialized():
        dist.destroy_process_group()


def broadcast_bn_stats(model: nn.Module) -> None:
    """Give every rank the batch norm statistics of rank 0, which are those in the checkpoint."""
    for module in model.modules() if comm.get_world_size() > 1 else ():
        if isinstance(module, nn.BatchNorm2d):
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)
