"""CUDA graphs: work is captured once, and each replay is one launch instead of hundreds."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Work = Callable[[], object]
Capture = Callable[[Work], Work]  # The work's inputs must be tensors at fixed addresses.


def eager(work: Work) -> Work:
    return work


class CudaGraphs:
    """Captures graphs that share a memory pool, so they run one at a time and keep no result in it.

    Make few of these. PyTorch hands out the same 32 streams in turn, and a graph that is freed
    takes its stream's cuBLAS workspace with it, though other graphs may still write there.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # The memory is gone with the last of them.

    def __call__(self, work: Work) -> Work:
        # A capture forbids what a first run does: compiling, and making cuBLAS's workspace.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Another engine's threads may use the device meanwhile.
        capture = torch.cuda.graph(graph, self._memory, self._stream, "thread_local")
        with _gc_disabled(), capture:
            work()
        self._graphs.append(graph)
        graph.replay()  # The first replay also uploads it.
        return graph.replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Freeing an old graph, as the garbage collector might, invalidates a capture in progress."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
