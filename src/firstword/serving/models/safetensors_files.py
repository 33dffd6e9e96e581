"""Weights in safetensors files, under the names that transformers gives them."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from firstword.errors import FirstwordError
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families.family import Family
from firstword.serving.models.tensors import MatchedTensors, Naming, Tensor, unreadable

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
# Where the layers and the head are: in a text model, then in multimodal ones, old and new.
_HEADS_BY_ROOT = {
    "model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.language_model": "lm_head",
}


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Config.read(folder / INDEX_FILE).section("weight_map")
    for tensor in index.values:
        if Path(name := index.text(tensor)).name != name or not name.endswith(".safetensors"):
            index.refuse(tensor, "and must be a safetensors file in the same folder")
    return sorted(set(index.values.values())) or [SINGLE_FILE]


def find_shards(folder: Path) -> tuple[Path, ...]:
    shards = tuple(folder / name for name in shard_names(folder))
    for missing in (shard for shard in shards if not shard.is_file()):
        if missing.name == SINGLE_FILE:
            raise explain_absence(str(folder), [path.name for path in folder.iterdir()])
        raise FirstwordError(f"{missing} is missing, and {INDEX_FILE} lists it. Download it.")
    return shards


def explain_absence(model: str, files: Collection[str]) -> FirstwordError:
    """For a folder or a repository that has these files, and no weights that we read."""
    if ggufs := sorted(name for name in files if name.lower().endswith(".gguf")):
        example = next((name for name in ggufs if "q8_0" in name.lower()), ggufs[0])
        joint = "/" if Path(model).is_dir() else ":"
        return FirstwordError(f"{model} has GGUF files. Name one, as in {model}{joint}{example}.")
    if "adapter_config.json" in files:
        return FirstwordError(f"{model} is an adapter. Merge it into its base model first.")
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in files):
        return FirstwordError(
            f"{model} has its weights as pickle files, which can run code and are never read. "
            "Convert them to safetensors."
        )
    return FirstwordError(f"{model} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE}.")


@dataclass(frozen=True, slots=True)
class SafetensorsFiles:
    paths: tuple[Path, ...]
    architecture: Architecture
    family: Family
    tied: bool

    @contextmanager
    def open(self) -> Iterator[MatchedTensors]:
        import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)

        with ExitStack() as files:
            tensors: dict[str, Tensor] = {}
            for path in self.paths:
                try:
                    file = files.enter_context(safe_open(path, "numpy"))
                except (SafetensorError, OSError) as error:
                    raise unreadable(path, error) from None
                names = file.keys()
                tensors |= {name: _tensor(file.get_slice(name), name, path) for name in names}
            folder, naming = self.paths[0].parent, self._naming(tensors)
            yield MatchedTensors(
                self.architecture, tensors, naming, folder, self.family.norm_offset
            )

    def _naming(self, stored: Collection[str]) -> Naming:
        root = next((root for root in _HEADS_BY_ROOT if f"{root}.norm.weight" in stored), "model")
        outer = {
            "embedding": f"{root}.embed_tokens",
            "final_norm": f"{root}.norm",
            "head": _HEADS_BY_ROOT[root],
        }
        names = {**outer, **_LAYER_NAMES, **self.family.tensor_names}
        return Naming(layers=f"{root}.layers", names=names, tied=self.tied)


def _tensor(stored: Any, name: str, path: Path) -> Tensor:
    def rows(start: int, stop: int) -> NDArray[np.float32]:
        if (kind := stored.get_dtype()) not in ("BF16", "F16", "F32"):
            raise FirstwordError(f"{name} in {path} is {kind}. Use bf16, f16 or f32 weights.")
        return np.asarray(stored[start:stop], dtype=np.float32)

    return Tensor(tuple(stored.get_shape()), rows)
