"""An architecture as data. Every backend runs the same forward pass over this description."""

from collections.abc import Iterable
from dataclasses import dataclass

from firstword.serving.models.blocks import (
    Block,
    FeedForward,
    LayerInput,
    Mixer,
    OutputScale,
    Shapes,
)


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    extras: tuple[LayerInput | OutputScale, ...] = ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        """In the order in which they run."""
        return (self.mixer, self.feed_forward, *self.extras)


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """x = embedding[token] * embedding_scale, then each layer's blocks, and then

    logits = head(final_norm(x)) * logit_scale, and cap * tanh(logits / cap) if there is a cap.
    """

    family: str
    vocabulary_size: int
    context_tokens: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied: bool = False  # The head is the embedding.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def kv_depth(self) -> int:
        """The layers up to the last that stores KV. Past that, only sampled tokens go on."""
        return 1 + max(index for index, layer in enumerate(self.layers) if layer.mixer.kv)

    @property
    def widest_window(self) -> int:
        """Of the sliding layers. Zero if there are none."""
        return max(layer.mixer.window or 0 for layer in self.layers)

    @property
    def layer_input_size(self) -> int:
        """Every layer has the same LayerInput, or none has one."""
        return sum(block.size for block in self.layers[0].extras if isinstance(block, LayerInput))

    def known_tokens(self, tokens: Iterable[int | None]) -> frozenset[int]:
        """Leaves out what the model cannot produce, such as the -1 that some files use for none."""
        return frozenset(t for t in tokens if t is not None and 0 <= t < self.vocabulary_size)

    def weight_shapes(self) -> Shapes:
        """Every weight by our name for it."""
        hidden, vocabulary = self.hidden_size, self.vocabulary_size
        shapes: Shapes = {"embedding": (vocabulary, hidden)}
        if size := self.layer_input_size:
            shapes |= {
                "layer_embedding": (vocabulary, len(self.layers) * size),
                "layer_projection": (len(self.layers) * size, hidden),
                "layer_norm": (size,),
            }
        for index, layer in enumerate(self.layers):
            for block in layer.blocks:
                own = block.weight_shapes(hidden).items()
                shapes |= {f"layers.{index}.{name}": shape for name, shape in own}
        return shapes | {"final_norm": (hidden,), "head": (vocabulary, hidden)}
