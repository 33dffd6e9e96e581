"""Tells the C++ core of an architecture, and of where in a page each layer's KV lies."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from firstword.serving.backends.cpu import _native
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Attention, Block, LatentAttention, LayerInput
from firstword.settings import KvPrecision

_NUMBER_BYTES = {"q8": 1, "q16": 2}


@dataclass(frozen=True, slots=True)
class PageLayout:
    places: Mapping[int, tuple[bool, int]]  # By layer: whether in the window pool, and the offset.
    page_bytes: int
    window_page_bytes: int

    @classmethod
    def of(cls, model: Architecture, kv_precision: KvPrecision, *, window_pool: bool) -> Self:
        places, sizes = {}, {False: 0, True: 0}
        for index, layer in enumerate(model.layers):
            if kv := layer.mixer.kv:
                slides = window_pool and kv.window is not None
                places[index] = (slides, sizes[slides])
                head_bytes = _native.head_page_bytes(kv.head_size, _NUMBER_BYTES[kv_precision])
                sizes[slides] += kv.kv_heads * head_bytes
        return cls(places, sizes[False], sizes[True])


def describe(
    model: Architecture, kv_precision: KvPrecision, layout: PageLayout, *, tied: bool
) -> _native.Model:
    rotaries = list(dict.fromkeys(layer.mixer.rotary for layer in model.layers))

    def options_of(block: Block, index: int) -> dict[str, float]:
        values = asdict(block)
        if isinstance(block, Attention | LatentAttention):
            shared = block.kv_layer if isinstance(block, Attention) else None
            in_window_pool, offset = layout.places[index if shared is None else shared]
            values |= asdict(block.kv) if block.kv else {}
            values |= {
                "rotary": rotaries.index(block.rotary),
                "stores": shared is None,
                "in_window_pool": in_window_pool,
                "page_offset": offset,
            }
        if isinstance(block, LayerInput):
            values["first_input"] = index * block.size
        return dict(_numbers(values))

    whole = asdict(model) | {
        "tied": tied,
        "kv_depth": model.kv_depth,
        "kv_number_bytes": _NUMBER_BYTES[kv_precision],
        "layer_input_size": model.layer_input_size,
    }
    return _native.Model(
        dict(_numbers(whole)),
        [_native.Rotary(rotary.frequencies, rotary.magnitude) for rotary in rotaries],
        [
            [(type(block).__name__, options_of(block, index)) for block in layer.blocks]
            for index, layer in enumerate(model.layers)
        ],
    )


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Flat: {"router": {"scale": 2, "scoring": "sigmoid"}} gives "router.scale" as 2, and
    "router.scoring.sigmoid" as 1. What is None is left out, and reads as 0.
    """
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield f"{prefix}{name}.{value}", 1
        elif isinstance(value, int | float):
            yield prefix + name, value
