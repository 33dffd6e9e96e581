"""Writes a few layers in Qwen3-30B-A3B's shape, with seeded weights, for every server to time.

    python -m benchmarks.seeded_model FOLDER --layers 4

It has SmolLM2's tokenizer and template. Its tokens spread over the experts about evenly.
"""

import json
import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from benchmarks.servers import SMALL

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VOCABULARY, HIDDEN, HEAD = CONFIG["vocab_size"], CONFIG["hidden_size"], CONFIG["head_dim"]


def layer_shapes(index: int) -> dict[str, tuple[int, ...]]:
    queries, keys = (HEAD * CONFIG[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    size, experts = CONFIG["moe_intermediate_size"], CONFIG["num_experts"]
    shapes = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (HEAD,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, HIDDEN)),
        "self_attn.q_proj": (queries, HIDDEN),
        "self_attn.o_proj": (HIDDEN, queries),
        "mlp.gate": (experts, HIDDEN),
    }
    for expert in (f"mlp.experts.{number}" for number in range(experts)):
        shapes |= dict.fromkeys((f"{expert}.gate_proj", f"{expert}.up_proj"), (size, HIDDEN))
        shapes[f"{expert}.down_proj"] = (HIDDEN, size)
    return {f"model.layers.{index}.{name}.weight": shape for name, shape in shapes.items()}


def main(folder: Path, layers: Annotated[int, typer.Option(min=1, max=48)] = 4) -> None:
    """Write the checkpoint into FOLDER. A layer takes 1.2 GB, and so does the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMALL, name), folder / name)
    spoken = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    random = np.random.default_rng(0)

    def weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float16)
        values = random.standard_normal(shape, np.float32)
        if name == "lm_head.weight":
            values[spoken:] = 0  # It must not pick a token that has no text.
        return (values if "embed" in name else values * shape[1] ** -0.5).astype(np.float16)

    outer = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, HIDDEN))
    shards = [outer | {"model.norm.weight": (HIDDEN,)}, *map(layer_shapes, range(layers))]
    places = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: weights(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shapes, file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    typer.run(main)
