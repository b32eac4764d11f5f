"""Real processes in a gloo group on loopback."""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import wait

import torch

from support.gpu import HAS_GPU

_DEADLOCK_SECONDS = 600


def _serve(rank, size, store, pipe, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    torch.distributed.barrier()
    try:
        pipe.send(function(rank, *arguments))
    except Exception as error:
        pipe.send(error)
    pipe.recv()  # a rank that leaves would look dead to the others


def on_ranks(size, function, *arguments, gpu=False):
    """What `function(rank, *arguments)` returns or raises on each rank; or None where the process has died."""
    context, results = multiprocessing.get_context("spawn" if gpu and HAS_GPU else "fork"), []
    with tempfile.TemporaryDirectory() as folder:
        pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        processes = [
            context.Process(target=_serve, args=(rank, size, f"{folder}/store", end, function, arguments))
            for rank, end in enumerate(ends)
        ]
        try:
            for process in processes:
                process.start()
            for pipe, process in zip(pipes, processes, strict=True):
                assert wait([pipe, process.sentinel], _DEADLOCK_SECONDS), "a rank hangs"
                results.append(pipe.recv() if pipe.poll() else None)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def results_on_ranks(size, function, *arguments, **options):
    results = on_ranks(size, function, *arguments, **options)
    for result in results:
        if isinstance(result, Exception):
            raise result
        assert result is not None, "a rank has died"
    return results
