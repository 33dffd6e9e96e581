"""The keys and values of every page."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from firstword.serving.backends.torch.tiling import PAGE_TOKENS
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Attention, KvNeed
from firstword.serving.scheduling.step import WindowPool


def page_bytes(model: Architecture, dtype: torch.dtype, sliding: bool | None = None) -> int:
    """Of all layers, or only of those that do or do not slide."""
    return sum(math.prod(_shape(need)) for need in _needs(model, sliding).values()) * dtype.itemsize


class KvPool:
    """A layer's pages lie together, so attention touches few of the device's own memory pages.

    Layers of one shape share a tensor, so that one launch copies a page for all of them.
    """

    def __init__(
        self, needs: Mapping[int, KvNeed], pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # On the CPU, memory that has not been written takes no room.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        self.pages = pages
        self.layers: dict[int, Tensor] = {}
        self._stacks: list[Tensor] = []
        for shape in dict.fromkeys(map(_shape, needs.values())):
            alike = [layer for layer, need in needs.items() if _shape(need) == shape]
            self._stacks.append(allocate(len(alike), pages, *shape, dtype=dtype, device=device))
            self.layers.update(zip(alike, self._stacks[-1], strict=True))
        self.page_bytes = sum(stack[:, 0].nbytes for stack in self._stacks)

    def copy(self, source: int, destination: int) -> None:
        for stack in self._stacks:
            stack[:, destination] = stack[:, source]

    def read(self, page: int) -> bytes:
        parts = (stack[:, page].contiguous().cpu() for stack in self._stacks)
        return b"".join(part.view(torch.uint8).numpy().data for part in parts)

    def write(self, page: int, content: bytes | memoryview) -> None:
        if len(content := memoryview(content).cast("B")) != self.page_bytes:
            raise ValueError("a page has the wrong size")
        for part in (stack[:, page] for stack in self._stacks):
            own, content = bytearray(content[: part.nbytes]), content[part.nbytes :]
            part.copy_(torch.frombuffer(own, dtype=part.dtype).view(part.shape))


class LayerKv(NamedTuple):
    pages: Tensor  # (pages, key or value, KV heads, tokens of a page, head size)
    pool: int


class KvCache:
    """Pool 0 has the ordinary pages. Pool 1, if there is a WindowPool, has the sliding layers'."""

    def __init__(
        self,
        model: Architecture,
        pages: int,
        window: WindowPool | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.window = window
        self.pools = [KvPool(_needs(model, False if window else None), pages, dtype, device)]
        if window:
            self.pools.append(KvPool(_needs(model, True), window.pages, dtype, device))
        self.layers: list[LayerKv] = []
        for index, mixer in enumerate(layer.mixer for layer in model.layers):
            if isinstance(mixer, Attention) and mixer.kv_layer is not None:
                self.layers.append(self.layers[mixer.kv_layer])
            else:
                pool = 0 if index in self.pools[0].layers else 1
                self.layers.append(LayerKv(self.pools[pool].layers[index], pool))


def _needs(model: Architecture, sliding: bool | None) -> dict[int, KvNeed]:
    return {
        index: need
        for index, layer in enumerate(model.layers)
        if (need := layer.mixer.kv) and sliding in (None, need.window is not None)
    }


def _shape(need: KvNeed) -> tuple[int, ...]:
    return 1 if need.latent else 2, need.kv_heads, PAGE_TOKENS, need.head_size
