"""How much arithmetic and how many bytes a model needs, from its config alone."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import FAMILIES, identify

# Mixtures of experts, which can be estimated though not served: the dense family of each,
# and the option that gives one expert's width.
_MIXTURES = {
    "mixtral": ("mistral", "intermediate_size"),
    "qwen3_moe": ("qwen3", "moe_intermediate_size"),
}
_STORAGE_OPTIONS = dict.fromkeys(("quantization_config", "quantization", "compression_config"))


@dataclass(frozen=True)
class ModelShape:
    architecture: Architecture  # Its MLP is one expert.
    tied: bool = False
    experts: int = 1
    active_experts: int = 1
    kv_number_bytes: int = 2

    @classmethod
    def of(cls, config: Config) -> Self:
        """How the checkpoint is stored does not matter: the precision is the caller's choice."""
        config, experts, active = config.but(**_STORAGE_OPTIONS), 1, 1
        if mixture := config.choice("model_type", {**dict.fromkeys(FAMILIES), **_MIXTURES}):
            config.forbid("mlp_only_layers")
            key = "num_experts" if "num_experts" in config else "num_local_experts"
            experts = config.whole(key)
            active = config.whole("num_experts_per_tok", most=experts)
            config = config.over({"sliding_window": None}).but(
                model_type=mixture[0],
                intermediate_size=config.whole(mixture[1]),
                architectures=None,
                num_local_experts=None,
            )
        family, config = identify(config, None)
        return cls(family.describe(config), config.flag("tie_word_embeddings"), experts, active)

    @property
    def parameters(self) -> int:
        tables = self.head_parameters * (1 if self.tied else 2)
        return tables + self._common_parameters + self.experts * self._expert_parameters

    @property
    def head_parameters(self) -> int:
        return self.architecture.vocabulary_size * self.architecture.hidden_size

    @property
    def token_parameters(self) -> int:
        """Active parameters for a token, without the output head, which only sampled rows use."""
        return self._common_parameters + self.active_experts * self._expert_parameters

    def parameters_read(self, tokens: int) -> float:
        """In one step, where tokens spread evenly over the experts."""
        idle_share = (1 - self.active_experts / self.experts) ** tokens
        in_experts = self.experts * (1 - idle_share) * self._expert_parameters
        return self.head_parameters + self._common_parameters + in_experts

    def attention_flops(self, start: int, end: int) -> int:
        """4 * heads * head_size for each query-key pair: a multiply-add for QK, and one for V."""
        pairs = sum(
            layers * (_pairs(end, window) - _pairs(start, window))
            for window, layers in self._windows.items()
        )
        return 4 * self.architecture.heads * self.architecture.head_size * pairs

    def kv_bytes(self, tokens: int) -> int:
        """The KV cache of `tokens` tokens. A sliding-window layer keeps only its window."""
        kept = sum(n * min(tokens, window or tokens) for window, n in self._windows.items())
        model = self.architecture
        return 2 * model.kv_heads * model.head_size * self.kv_number_bytes * kept

    @cached_property
    def _windows(self) -> Counter[int | None]:
        return Counter(layer.window for layer in self.architecture.layers)

    @cached_property
    def _expert_parameters(self) -> int:
        model = self.architecture
        return 3 * model.hidden_size * model.mlp_size * len(model.layers)

    @cached_property
    def _common_parameters(self) -> int:
        model = self.architecture
        dense = sum(map(math.prod, model.weight_shapes().values()))
        routers = (self.experts > 1) * self.experts * model.hidden_size * len(model.layers)
        return dense - 2 * self.head_parameters - self._expert_parameters + routers


def _pairs(tokens: int, window: int | None) -> int:
    """Query-key pairs under a causal mask: n (n + 1) / 2 up to the window, then `window` each."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * growing
