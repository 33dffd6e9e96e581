"""Mixtral: Mistral with a few large experts."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import mistral, parts
from firstword.serving.models.families.family import Family, Storage


def describe(config: Config) -> Architecture:
    count = config.first_of("num_experts", "num_local_experts")
    mixers = parts.with_windows(parts.attention(config), config)
    return parts.decoder(config, mixers, parts.experts(config, count, "intermediate_size"))


_NAMES = {
    "router": "block_sparse_moe.gate | mlp.gate",
    "expert_gate": "block_sparse_moe.experts.*.w1 | mlp.experts.gate_up_proj",
    "expert_up": "block_sparse_moe.experts.*.w3 | mlp.experts.gate_up_proj",
    "expert_down": "block_sparse_moe.experts.*.w2 | mlp.experts.down_proj",
}

FAMILY = Family(
    describe,
    defaults={
        **mistral.FAMILY.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    storage=lambda _: Storage(names=_NAMES),
)
