"""Running a test's body in two processes that share a process group."""

import weakref

import torch
import torch.distributed as dist

from erpn_d2.engine.distributed import destroy_distributed


def run_in_two_processes(function, directory, *arguments):
    """Calls `function(rank, directory, *arguments)` in each process."""
    torch.multiprocessing.spawn(_run_rank, (function, directory, *arguments), nprocs=2)


def _run_rank(rank, function, directory, *arguments):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    group = weakref.ref(dist.group.WORLD)
    function(rank, directory, *arguments)
    destroy_distributed()
    assert group() is None, "The group's threads still run, and may abort the exit"
