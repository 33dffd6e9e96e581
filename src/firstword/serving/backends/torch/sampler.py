"""The rule of `scheduling/sampling.py`, on the device. Only tokens and logprobs come back.

It needs no graph: nothing here waits for the device until the end, so the host queues it all while
the forward pass still runs. That lets a pass skip the stages that none of its draws asks for.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from firstword.serving.backends.torch.devices import upload
from firstword.serving.backends.torch.kernels import Kernels
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Sample

MOST_DRAWS = 64  # At a time. It bounds the memory that scoring a long prompt takes.
_LEAST_TEMPERATURE = 1e-6


class Sampler:
    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample]:
        """`logits` has a row for each draw, and is overwritten."""
        wanted = [draw.sampling.top_logprobs for draw in draws]
        logprobs = logits.log_softmax(1) if any(count is not None for count in wanted) else None
        self._adjust(logits, draws)
        self._penalize_repeats(logits, draws)
        self._mask(logits, draws)
        tokens = self._choose(logits, draws)
        if logprobs is None:
            return [Sample(token) for token in tokens.tolist()]
        own = logprobs.gather(1, tokens[:, None])[:, 0]
        tops = _top_logprobs(logprobs, max(count or 0 for count in wanted))
        return [
            Sample(token) if count is None else Sample(token, logprob, best[:count])
            for token, logprob, best, count in zip(
                tokens.tolist(), own.tolist(), tops, wanted, strict=True
            )
        ]

    def _adjust(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        if changes := [change for draw in draws for change in draw.adjustments.values()]:
            places = self._places([list(draw.adjustments) for draw in draws])
            scores[places] += self._floats(changes)

    def _penalize_repeats(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        if any(draw.repeated for draw in draws):
            rows, tokens = self._places([list(draw.repeated) for draw in draws])
            penalties = self._floats([draw.sampling.repetition_penalty for draw in draws])[rows]
            seen = scores[rows, tokens]
            scores[rows, tokens] = torch.where(seen > 0, seen / penalties, seen * penalties)

    def _mask(self, scores: Tensor, draws: Sequence[Draw]) -> None:
        if any(draw.mask for draw in draws):
            size_bytes = -(-scores.shape[1] // 8)
            masks = [(draw.mask or b"\xff" * size_bytes)[:size_bytes] for draw in draws]
            packed = torch.frombuffer(bytearray().join(masks), dtype=torch.uint8)
            bits = torch.arange(8, dtype=torch.uint8, device=self._device)
            allowed = upload(packed, self._device).view(len(draws), -1, 1) >> bits & 1
            scores.masked_fill_(allowed.flatten(1)[:, : scores.shape[1]] == 0, -math.inf)

    def _choose(self, scores: Tensor, draws: Sequence[Draw]) -> Tensor:
        top, tokens = scores.max(1)  # A tie goes to the lowest token.
        if random_rows := [row for row, draw in enumerate(draws) if _is_random(draw)]:
            rows, samplings = (
                self._integers(random_rows),
                [draws[row].sampling for row in random_rows],
            )
            temperatures = self._floats([sampling.temperature for sampling in samplings])
            shifted = (scores[rows] - top[rows, None]) / temperatures[:, None]
            keys = [draws[row].sampling.noise_key(draws[row].position) for row in random_rows]
            signed = torch.from_numpy(np.array(keys, np.uint64).view(np.int64))
            floors = self._floors(shifted, samplings)
            tokens[rows] = self._kernels.gumbel_max(shifted, floors, upload(signed, self._device))
        if given := {row: draw.given for row, draw in enumerate(draws) if draw.given is not None}:
            tokens[self._integers(list(given))] = self._integers(list(given.values()))
        return tokens

    def _floors(self, shifted: Tensor, samplings: Sequence[Sampling]) -> Tensor:
        """The lowest logit of each row that passes top-k, top-p and min-p. A row's maximum is 0."""
        floors = self._floats([math.log(s.min_p) if s.min_p > 0 else -math.inf for s in samplings])
        if all(sampling.top_k <= 0 and sampling.top_p >= 1 for sampling in samplings):
            return floors
        size = shifted.shape[1]
        ranked = shifted.sort(1, descending=True).values
        last = self._integers([s.top_k - 1 if 0 < s.top_k < size else size - 1 for s in samplings])
        kth = ranked.gather(1, last[:, None])
        masses = ranked.exp().where(ranked >= kth, 0).cumsum(1)
        shares = self._floats([s.top_p if s.top_p < 1 else math.inf for s in samplings])
        # The nucleus has the best token, and each one whose predecessors sum to less than top_p.
        short = (masses[:, :-1] < shares[:, None] * masses[:, -1:]).sum(1, keepdim=True)
        return floors.maximum(kth.maximum(ranked.gather(1, short))[:, 0])

    def _places(self, tokens_by_row: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        rows = np.repeat(np.arange(len(tokens_by_row)), [len(row) for row in tokens_by_row])
        tokens = np.concatenate([np.array(row, np.int64) for row in tokens_by_row])
        places = upload(torch.from_numpy(np.stack([rows, tokens])), self._device)
        return places[0], places[1]

    def _floats(self, values: Sequence[float]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.float32), self._device)

    def _integers(self, values: Sequence[int]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.int64), self._device)


def _is_random(draw: Draw) -> bool:
    return draw.given is None and draw.sampling.temperature >= _LEAST_TEMPERATURE


def _top_logprobs(logprobs: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """Ties, which are common with 16-bit logits, put the lower token first."""
    if not count:
        return [[] for _ in range(len(logprobs))]
    values, tokens = logprobs.sort(dim=1, descending=True, stable=True)
    rows = zip(tokens[:, :count].tolist(), values[:, :count].tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]
