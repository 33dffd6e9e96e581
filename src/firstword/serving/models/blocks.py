"""The blocks that layers are made of. Each gives its weights, its need of cache and its work.

Below, x is a token's residual, and a weight's name stands for applying it. A block adds its result
to x. A matrix is (outputs, inputs), and those of experts or heads are stacked by rows.
"""

import math
from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Rotary:
    """RoPE. Dimension i of a head pairs with i + len(frequencies). Later ones are not rotated."""

    frequencies: tuple[float, ...]  # In radians for each position.
    magnitude: float = 1.0  # Multiplies the cosines and sines.


NO_ROTARY = Rotary(())


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """Multiplies a query by 1 + strength * ln(1 + position // period)."""

    strength: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class Activation:
    """g * sigmoid(linear * g + cubic * g^3) * (u + up_offset), for a gate g and an up projection u.

    First g is clamped to at most `limit`, and u to within it either way.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclass(frozen=True, slots=True)
class KvNeed:
    """What a layer keeps of each token."""

    kv_heads: int
    head_size: int
    window: int | None = None  # How many tokens a query sees, itself included.
    latent: bool = False  # A key is its own value.


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """attention_output(attend(query(n), key(n), value(n))), where n = attention_norm(x)"""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # Of the scores.
    rotary: Rotary
    window: int | None = None
    biased: frozenset[str] = frozenset()  # Which of its matrices have a bias.
    query_key_norms: bool = False  # On each head, before RoPE.
    value_norm: bool = False  # On each head, without gains.
    sinks: bool = False  # A score for each head, which joins the softmax and has no value.
    query_scaling: QueryScaling = QueryScaling()
    kv_layer: int | None = None  # An earlier layer, whose keys and values it reads as its own.
    output_norm: bool = False  # On its result, before that is added.

    @property
    def kv(self) -> KvNeed | None:
        stores = self.kv_layer is None
        return KvNeed(self.kv_heads, self.head_size, self.window) if stores else None

    @property
    def pair_flops(self) -> int:
        """For one token and one that it attends to: a multiply-add for QK, and one for V."""
        return 4 * self.heads * self.head_size

    def weight_shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {"attention_norm": (hidden,), "query": (queries, hidden)}
        if self.kv:
            shapes |= {"key": (keys, hidden), "value": (keys, hidden)}
        shapes["attention_output"] = (hidden, queries)
        return (
            _with_biases(shapes, self.biased)
            | _vectors(self.head_size, query_norm=self.query_key_norms)
            | _vectors(self.head_size, key_norm=self.query_key_norms and bool(self.kv))
            | _vectors(self.heads, sinks=self.sinks)
            | _vectors(hidden, attention_output_norm=self.output_norm)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA), with each head's keys and values absorbed.

    With n = attention_norm(x), and [a | b] for a vector whose part `a` gets RoPE:
        [r | c] = latent(n), and the one KV head caches [r | latent_norm(c)], as key and as value
        [p | q] = a head of query(query_down_norm(query_down(n))), or of query(n)
        a head attends with [p | head_keys(q)], gets [_ | m], and gives head_values(m)
    """

    heads: int
    query_rank: int | None  # The outputs of `query_down`, if there is one.
    latent_size: int  # c
    plain_size: int  # q
    value_size: int
    scale: float
    rotary: Rotary
    latent_epsilon: float  # Of the two inner norms.
    biased: frozenset[str] = frozenset()
    query_scaling: QueryScaling = QueryScaling()

    @property
    def window(self) -> None:
        return None

    @property
    def rotated_size(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def kv(self) -> KvNeed:
        return KvNeed(1, self.rotated_size + self.latent_size, latent=True)

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.rotated_size + 2 * self.latent_size)

    def weight_shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"attention_norm": (hidden,)}
        if rank := self.query_rank:
            shapes |= {"query_down": (rank, hidden), "query_down_norm": (rank,)}
        shapes |= {
            "query": (self.heads * (self.rotated_size + self.plain_size), rank or hidden),
            "latent": (self.kv.head_size, hidden),
            "latent_norm": (self.latent_size,),
            "head_keys": (self.heads * self.latent_size, self.plain_size),
            "head_values": (self.heads * self.value_size, self.latent_size),
            "attention_output": (hidden, self.heads * self.value_size),
        }
        return _with_biases(shapes, self.biased)


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    """down(activation(gate(n), up(n))), where n = mlp_norm(x)"""

    size: int
    activation: Activation = SILU
    biased: bool = False
    output_norm: bool = False

    def weight_shapes(self, hidden: int) -> Shapes:
        return (
            _vectors(hidden, mlp_norm=True)
            | _gated("", 1, self.size, hidden, self.biased)
            | _vectors(hidden, mlp_output_norm=self.output_norm)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Router:
    """Picks a token's experts and weighs them, in float32. Of equal experts, the first is picked.

    scores = scoring(router(n)), and experts rank by score + selection_bias. Their groups rank by
    the sum of their best two, and only the best `chosen_groups` are picked from. An expert's weight
    is its score, over the sum of those picked if it `normalizes`, times scale and expert_scales.
    """

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    biased: bool = False
    selection_bias: bool = False
    expert_scales: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """The weighted sum of a token's `active` experts, each an MLP, plus the shared MLP if any.

    All of them and the router read mlp_norm(x). With `branch_norms`, as in Gemma 4, the router
    reads router_norm(x) and the experts read experts_norm(x), and before the two branches are
    added, they get experts_output_norm and shared_output_norm.
    """

    count: int
    active: int
    size: int  # Of one expert.
    router: Router = Router()
    activation: Activation = SILU
    biased: bool = False  # The experts, and never the shared MLP.
    shared_size: int = 0
    branch_norms: bool = False  # Only with a shared MLP.
    output_norm: bool = False

    def expert_weights(self, hidden: int) -> int:
        """How many numbers one expert has."""
        return sum(map(math.prod, _gated("", 1, self.size, hidden, self.biased).values()))

    def weight_shapes(self, hidden: int) -> Shapes:
        router, own = self.router, self.branch_norms
        return (
            _vectors(hidden, mlp_norm=True, mlp_output_norm=self.output_norm)
            | {"router": (self.count, hidden)}
            | _vectors(self.count, **{"router.bias": router.biased})
            | _vectors(self.count, selection_bias=router.selection_bias)
            | _vectors(self.count, expert_scales=router.expert_scales)
            | _gated("expert_", self.count, self.size, hidden, self.biased)
            | (_gated("shared_", 1, self.shared_size, hidden, False) if self.shared_size else {})
            | _vectors(hidden, router_norm=own, experts_norm=own)
            | _vectors(hidden, experts_output_norm=own, shared_output_norm=own)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInput:
    """input_output_norm(input_output(activation(input_gate(x), u))): per-layer embeddings.

    With e a token's scaled embedding, u is this layer's `size` numbers of
        (layer_norm(layer_projection(e) / sqrt(hidden)) + layer_embedding[token] sqrt(size)) / √2
    where the norm is over each layer's numbers. Those three weights are the whole model's.
    """

    size: int
    activation: Activation

    def weight_shapes(self, hidden: int) -> Shapes:
        return {
            "input_gate": (self.size, hidden),
            "input_output": (hidden, self.size),
            "input_output_norm": (hidden,),
        }


@dataclass(frozen=True, slots=True)
class OutputScale:
    """Adds nothing, and multiplies x by one number."""

    def weight_shapes(self, hidden: int) -> Shapes:
        return {"output_scale": (1,)}


Mixer = Attention | LatentAttention
FeedForward = Mlp | Experts
Block = Mixer | FeedForward | LayerInput | OutputScale


def _vectors(size: int, **present: bool) -> Shapes:
    return {name: (size,) for name, there in present.items() if there}


def _with_biases(shapes: Shapes, biased: frozenset[str]) -> Shapes:
    return shapes | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if name in biased}


def _gated(prefix: str, count: int, size: int, hidden: int, biased: bool) -> Shapes:
    shapes: Shapes = {
        f"{prefix}gate": (count * size, hidden),
        f"{prefix}up": (count * size, hidden),
        f"{prefix}down": (count * hidden, size),
    }
    return _with_biases(shapes, frozenset(shapes if biased else ()))
