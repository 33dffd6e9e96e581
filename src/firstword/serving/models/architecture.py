"""An architecture as data. Every backend runs the same forward pass over this description."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Rotary:
    """RoPE. Dimension i of a head pairs with i + len(frequencies). Later ones are not rotated."""

    frequencies: tuple[float, ...]  # In radians for each position.
    magnitude: float = 1.0  # Multiplies the cosines and sines.


@dataclass(frozen=True, slots=True)
class Layer:
    rotary: Rotary
    window: int | None = None  # How many tokens a query sees, itself included.


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    family: str
    vocabulary_size: int
    context_tokens: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    attention_scale: float
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    biased: frozenset[str] = frozenset()  # Which of a layer's matrices have a bias.
    query_key_norms: bool = False
    output_norms: bool = False  # After attention and after the MLP, before the residual is added.

    def known_tokens(self, tokens: Iterable[int | None]) -> frozenset[int]:
        """Leaves out what the model cannot produce, such as the -1 that some files use for none."""
        return frozenset(t for t in tokens if t is not None and 0 <= t < self.vocabulary_size)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by our name for it. A matrix is (outputs, inputs)."""
        hidden, queries = self.hidden_size, self.heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "query": (queries, hidden),
            "key": (self.kv_heads * self.head_size, hidden),
            "value": (self.kv_heads * self.head_size, hidden),
            "attention_output": (hidden, queries),
            "mlp_norm": (hidden,),
            "gate": (self.mlp_size, hidden),
            "up": (self.mlp_size, hidden),
            "down": (hidden, self.mlp_size),
        }
        layer |= {f"{name}.bias": layer[name][:1] for name in sorted(self.biased)}
        if self.query_key_norms:
            layer |= {"query_norm": (self.head_size,), "key_norm": (self.head_size,)}
        if self.output_norms:
            layer |= {"attention_output_norm": (hidden,), "mlp_output_norm": (hidden,)}
        return {
            "embedding": (self.vocabulary_size, hidden),
            **{
                f"layers.{index}.{name}": shape
                for index in range(len(self.layers))
                for name, shape in layer.items()
            },
            "final_norm": (hidden,),
            "head": (self.vocabulary_size, hidden),
        }
