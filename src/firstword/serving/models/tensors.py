"""Finds each weight of an architecture among the tensors of a file, whatever its format."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.models.architecture import Architecture

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    rows: Callable[[int, int], NDArray[np.float32]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Naming:
    """A format's names for our weights. Those that share a name are stacked in one tensor."""

    layers: str  # What comes before a layer's number.
    names: Mapping[str, str]
    tied: bool  # Whether the embedding may stand in for the head.

    def of(self, weight: str) -> str:
        kind = "bias" if weight.endswith(".bias") else "weight"
        *layer, part = weight.removesuffix(".bias").split(".")
        return ".".join([*([self.layers, layer[1]] if layer else []), self.names[part], kind])


class MatchedTensors:
    """Every weight is there in its shape, and no tensor that would change the result is unused."""

    def __init__(
        self,
        architecture: Architecture,
        tensors: Mapping[str, Tensor],
        naming: Naming,
        source: Path,
        norm_offset: float = 0.0,
    ) -> None:
        self._source, self._norm_offset = source, norm_offset
        self._tensors = dict(tensors)
        if naming.tied:  # A file stores tied weights once, under either name.
            pair = [naming.of("embedding"), naming.of("head")]
            for name in tensors.keys() & pair:
                self._tensors = dict.fromkeys(pair, tensors[name]) | self._tensors

        self._places: dict[str, tuple[str, int]] = {}  # The tensor's name, and the first row.
        rows: dict[str, int] = defaultdict(int)
        shapes = {}
        for weight, (height, *width) in architecture.weight_shapes().items():
            name = naming.of(weight)
            self._places[weight] = (name, rows[name])
            rows[name] += height
            shapes[name] = (rows[name], *width)
        self._check(shapes, ours=(f"{naming.layers}.", f"{naming.names['head']}."))

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        stored, first = self._places[name]
        with np.errstate(all="ignore"):
            rows = self._tensors[stored].rows(first + start, first + stop)
        if not np.isfinite(rows).all():
            raise FirstwordError(f"{stored} in {self._source} is damaged: not all of it is finite.")
        return rows + np.float32(self._norm_offset) if name.endswith("_norm") else rows

    def _check(self, shapes: Mapping[str, tuple[int, ...]], ours: tuple[str, ...]) -> None:
        for name, shape in shapes.items():
            if name not in self._tensors:
                raise FirstwordError(f"The weights in {self._source} lack {name}.")
            if (found := self._tensors[name].shape) != shape:
                raise FirstwordError(
                    f"{name} in {self._source} has the shape {found}, "
                    f"and the model's settings say {shape}."
                )
        for name in sorted(self._tensors.keys() - shapes.keys()):
            if name.startswith(ours) and not name.endswith("rotary_emb.inv_freq"):
                raise FirstwordError(
                    f"The weights in {self._source} have {name!r}, which has no place in the "
                    "architecture that its settings describe."
                )


def unreadable(path: Path, error: Exception) -> FirstwordError:
    """Says why a library could not open a file of weights, in terms of what to do about it."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as cause:
        return FirstwordError(f"Cannot read {path}: {cause.strerror}.")
    if start == _LFS_POINTER:
        return FirstwordError(f"{path} is only a Git LFS pointer. Run `git lfs pull` beside it.")
    detail = " ".join(str(error).split())[:120]
    # In the hub's cache a file is a link, and a download would only link the same bytes again.
    culprit = path.resolve() if path.is_symlink() else "it"
    return FirstwordError(
        f"{path} is cut short or damaged ({detail}). Delete {culprit} and download it again."
    )
