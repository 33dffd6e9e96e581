"""The forward pass. It never reads a tensor on the host, so a graph can capture it."""

import torch
from torch import Tensor
from torch.nn import functional

from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.kernels import Kernels, RopeAngles
from firstword.serving.backends.torch.pool import KvPool
from firstword.serving.backends.torch.weights import ModelWeights
from firstword.serving.models.architecture import Architecture, Rotary


class Transformer:
    def __init__(
        self, model: Architecture, weights: ModelWeights, pool: KvPool, kernels: Kernels
    ) -> None:
        self.model, self.pool, self.kernels, self._weights = model, pool, kernels, weights
        self.device, self.dtype = weights.embedding.device, weights.embedding.dtype
        rotaries = list(dict.fromkeys(layer.rotary for layer in model.layers))
        self._ropes = [Rope(rotary, model.head_size, self.device) for rotary in rotaries]
        self._rope_of_layer = [rotaries.index(layer.rotary) for layer in model.layers]

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values, and returns the final hidden states, normed."""
        model, kernels, epsilon = self.model, self.kernels, self.model.norm_epsilon
        angles = [rope.angles(batch.positions) for rope in self._ropes]
        delta = functional.embedding(batch.tokens, self._weights.embedding) * model.embedding_scale
        residual, delta_norm = torch.zeros_like(delta, dtype=torch.float32), None
        for index, layer in enumerate(self._weights.layers):
            pages, rope = self.pool.layers[index], angles[self._rope_of_layer[index]]
            window = model.layers[index].window

            rows = kernels.add_and_norm(residual, delta, delta_norm, layer.attention_norm, epsilon)
            rows = layer.query_key_value.apply(rows, kernels)
            rows = kernels.rope_and_store(rows, rope, layer.head_norms, epsilon, pages, batch.slots)
            rows = kernels.attend(rows, pages, batch, model.attention_scale, window)
            delta = layer.attention_output.apply(rows.flatten(1), kernels)
            delta_norm = layer.attention_output_norm

            rows = kernels.add_and_norm(residual, delta, delta_norm, layer.mlp_norm, epsilon)
            rows = kernels.gate(layer.gate_up.apply(rows, kernels), model.activation)
            delta, delta_norm = layer.down.apply(rows, kernels), layer.mlp_output_norm
        return kernels.add_and_norm(residual, delta, delta_norm, self._weights.final_norm, epsilon)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(states, self._weights.head).float()


class Rope:
    """Has a frequency for every dimension, zero if it is not rotated, so kernels need no cases."""

    def __init__(self, rotary: Rotary, head_size: int, device: torch.device) -> None:
        self._pairs = len(rotary.frequencies)
        unrotated = head_size - 2 * self._pairs
        # (a, b) becomes (a cos - b sin, b cos + a sin). As sin(-x) = -sin(x), a's frequency is -f.
        frequencies = [*(-f for f in rotary.frequencies), *rotary.frequencies, *[0.0] * unrotated]
        magnitudes = [rotary.magnitude] * 2 * self._pairs + [1.0] * unrotated
        self._frequencies, self._magnitudes = torch.tensor([frequencies, magnitudes], device=device)

    def angles(self, positions: Tensor) -> RopeAngles:
        angles = positions[:, None] * self._frequencies
        return RopeAngles(
            angles.cos() * self._magnitudes, angles.sin() * self._magnitudes, self._pairs
        )
