"""Weights in GGUF files, in any quantization that the gguf library can dequantize."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import ReaderTensor, dequantize
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.gguf.reader import read_contents
from firstword.serving.models.tensors import MatchedTensors, Naming, Tensor

_NAMES = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
}


@dataclass(frozen=True, slots=True)
class GgufFiles:
    paths: tuple[Path, ...]
    architecture: Architecture

    @contextmanager
    def open(self) -> Iterator[MatchedTensors]:
        stored, source = read_contents(self.paths).tensors, self.paths[0]
        tensors = {name: as_tensor(tensor, str(source)) for name, tensor in stored.items()}
        if self.architecture.family == "llama":
            tensors |= {
                name: _deinterleaved(tensor, self.architecture)
                for name, tensor in tensors.items()
                if ".attn_q." in name or ".attn_k." in name
            }
        yield MatchedTensors(self.architecture, tensors, self._naming(tensors), source)

    def _naming(self, stored: Collection[str]) -> Naming:
        names = dict(_NAMES)
        if self.architecture.family == "phi3":
            names["gate"] = names["up"]
        if self.architecture.family != "llama" and "blk.0.attn_qkv.weight" in stored:
            names |= dict.fromkeys(("query", "key", "value"), "attn_qkv")
        return Naming(layers="blk", names=names, tied=True)


def as_tensor(stored: ReaderTensor, source: str) -> Tensor:
    shape = tuple(reversed(stored.shape.tolist())) or (1,)

    def rows(start: int, stop: int) -> NDArray[np.float32]:
        try:
            if len(shape) == 1:  # A slice of a vector could split a quantization block.
                return np.asarray(dequantize(stored.data, stored.tensor_type)).ravel()[start:stop]
            return np.asarray(dequantize(stored.data[start:stop], stored.tensor_type))
        except NotImplementedError:
            raise FirstwordError(
                f"{stored.name} in {source} is {stored.tensor_type.name}, which the gguf library "
                "cannot read. Use another quantization, such as Q8_0."
            ) from None

    return Tensor(shape, rows)


def _deinterleaved(tensor: Tensor, architecture: Architecture) -> Tensor:
    """GGUF's Llama has interleaved RoPE pairs (2i, 2i + 1). Ours are NeoX's, (i, i + half)."""
    mixer = architecture.layers[0].mixer
    assert mixer.kv
    size, rotated = mixer.kv.head_size, 2 * len(mixer.rotary.frequencies)
    order = np.r_[0:rotated:2, 1:rotated:2, rotated:size]

    def rows(start: int, stop: int) -> NDArray[np.float32]:
        first, wanted = start - start % size, np.arange(start, stop)
        whole_heads = tensor.rows(first, stop + -stop % size)
        places: NDArray[np.int64] = wanted - wanted % size + order[wanted % size] - first
        return whole_heads[places]

    return Tensor(tensor.shape, rows)
