"""Undoes GGUF's quantizations with the gguf library, and the two commonest ones faster."""

from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from gguf.quants import Q4_K

from firstword.serving.models.minifloats import Bytes, decode_mxfp4
from firstword.serving.models.views import Floats


@cache
def readable_kind(number: int) -> GGMLQuantizationType | None:
    try:
        kind = GGMLQuantizationType(number)
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return kind


def decode(rows: Bytes, kind: GGMLQuantizationType) -> Floats:
    blocks = rows.reshape(-1, GGML_QUANT_SIZES[kind][1])
    if kind is GGMLQuantizationType.MXFP4:
        values = decode_mxfp4(blocks[:, 1:], blocks[:, 0], interleaved=False)
    elif kind is GGMLQuantizationType.Q4_K:
        values = _decode_q4_k(blocks)
    else:
        values = np.require(dequantize(rows, kind), np.float32, ["WRITEABLE"])
    return values.reshape(len(rows), -1)


def _decode_q4_k(blocks: Bytes) -> Floats:
    """A block is two f16 factors, 12 bytes of scales and minimums, and 8 groups of 32 nibbles."""
    factors = blocks[:, :4].view(np.float16).astype(np.float32)
    scales, minimums = Q4_K.get_scale_min(blocks[:, 4:16])
    packed = blocks[:, 16:].reshape(-1, 4, 32)
    values = np.stack([packed & 15, packed >> 4], axis=2).reshape(-1, 8, 32).astype(np.float32)
    values *= (factors[:, :1] * scales)[..., None]
    values -= (factors[:, 1:] * minimums)[..., None]
    return values
