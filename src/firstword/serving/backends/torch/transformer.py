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
        self._dials = [Dial(rotary, model.head_size, self.device) for rotary in rotaries]
        self._dial_of_layer = [rotaries.index(layer.rotary) for layer in model.layers]

    def read(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values, and gives each token's last hidden state, normed."""
        model, kernels, epsilon = self.model, self.kernels, self.model.norm_epsilon
        turns = [dial.turn(batch.positions) for dial in self._dials]
        change = functional.embedding(batch.tokens, self._weights.embedding) * model.embedding_scale
        residual, change_norm = torch.zeros_like(change, dtype=torch.float32), None
        for index, layer in enumerate(self._weights.layers):
            pages, turn = self.pool.layers[index], turns[self._dial_of_layer[index]]
            window = model.layers[index].window

            rows = kernels.add_and_norm(
                residual, change, change_norm, layer.attention_norm, epsilon
            )
            rows = layer.query_key_value.apply(rows, kernels)
            rows = kernels.rotate_and_store(
                rows, turn, layer.head_norms, epsilon, pages, batch.slots
            )
            rows = kernels.attend(rows, pages, batch, model.attention_scale, window)
            change = layer.attention_output.apply(rows.flatten(1), kernels)
            change_norm = layer.attention_output_norm

            rows = kernels.add_and_norm(residual, change, change_norm, layer.mlp_norm, epsilon)
            rows = kernels.gate(layer.gate_up.apply(rows, kernels), model.activation)
            change, change_norm = layer.down.apply(rows, kernels), layer.mlp_output_norm
        return kernels.add_and_norm(
            residual, change, change_norm, self._weights.final_norm, epsilon
        )

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(states, self._weights.head).float()


class Dial:
    """Spells a rotary out for every dimension of a head, so that kernels need no cases."""

    def __init__(self, rotary: Rotary, head_size: int, device: torch.device) -> None:
        self._pairs = len(rotary.frequencies)
        still = head_size - 2 * self._pairs
        # The first of a pair loses what the second gains, and sine is an odd function.
        frequencies = [*(-f for f in rotary.frequencies), *rotary.frequencies, *[0.0] * still]
        magnitudes = [rotary.magnitude] * 2 * self._pairs + [1.0] * still
        self._frequencies, self._magnitudes = torch.tensor([frequencies, magnitudes], device=device)

    def turn(self, positions: Tensor) -> RopeAngles:
        angles = positions[:, None] * self._frequencies
        return RopeAngles(
            angles.cos() * self._magnitudes, angles.sin() * self._magnitudes, self._pairs
        )
