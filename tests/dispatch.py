"""Counting the operations that a GPU would launch, and those that would synchronize."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_SYNCHRONIZING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "torchvision.nms")


class DispatchCounter(TorchDispatchMode):
    """A registered operator counts as one operation."""

    operation_count = sync_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function)
        has_indices = "aten.index" in name and isinstance(args[1], list | tuple)
        has_mask = has_indices and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.operation_count += 1
        self.sync_count += has_mask or any(op in name for op in (*_SYNCHRONIZING, "aten.equal"))
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def count_dispatches():
    counter, tolist = DispatchCounter(), torch.Tensor.tolist

    def count_tolist(tensor):  # on a CPU it dispatches nothing
        counter.sync_count += 1
        return tolist(tensor)

    with mock.patch.object(torch.Tensor, "tolist", count_tolist), counter:
        yield counter
