"""The keys and values of every page."""

import math

import torch

from firstword.serving.backends.torch.tiling import PAGE_TOKENS
from firstword.serving.models.architecture import Architecture


def page_bytes(model: Architecture, dtype: torch.dtype) -> int:
    return math.prod(_shape(model, pages=1)) * dtype.itemsize


class KvPool:
    """A layer's pages lie together, so attention touches few of the device's own memory pages."""

    def __init__(
        self, model: Architecture, pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # On the CPU, memory that has not been written takes no room.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        self.layers = allocate(_shape(model, pages), dtype=dtype, device=device)

    def copy(self, source: int, destination: int) -> None:
        self.layers[:, destination] = self.layers[:, source]

    def read(self, page: int) -> bytes:
        return self.layers[:, page].contiguous().cpu().view(torch.uint8).numpy().tobytes()

    def write(self, page: int, content: bytes | memoryview) -> None:
        destination = self.layers[:, page]
        numbers = torch.frombuffer(bytearray(content), dtype=destination.dtype)
        destination.copy_(numbers.view(destination.shape))


def _shape(model: Architecture, pages: int) -> tuple[int, ...]:
    return len(model.layers), pages, 2, model.kv_heads, PAGE_TOKENS, model.head_size
