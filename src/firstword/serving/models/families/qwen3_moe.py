"""Qwen3-MoE and Qwen3-Coder: Qwen3's attention with many small experts, perhaps not everywhere."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Router
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts, qwen3
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    config.forbid("dual_chunk_attention_config", "shared_expert_intermediate_size")
    count = config.first_of("num_local_experts", "num_experts")
    experts = parts.experts(config, count, "moe_intermediate_size")
    experts = replace(experts, router=Router(normalizes=config.flag("norm_topk_prob")))
    dense, period = config.items("mlp_only_layers", int, []), config.whole("decoder_sparse_step")
    feed_forwards = [
        parts.mlp(config) if index in dense or (index + 1) % period else experts
        for index in parts.layer_indices(config)
    ]
    slides = config.flag("use_sliding_window")
    mixers = parts.with_windows(qwen3.attention(config), config, lambda _: slides)
    return parts.decoder(config, mixers, feed_forwards)


FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
)
