"""A whole model in Llama-3.1-8B's shape, or a tiny one where the kernels are interpreted."""

import copy
import gc

import numpy as np
import pytest
import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import LLAMA_8B, TINY, SeededWeights, describe, seeded_checkpoint
from firstword.serving.backends.torch.devices import free_bytes
from firstword.serving.backends.torch.start import start_on_torch
from firstword.serving.backends.torch.tiling import pages_for
from firstword.serving.models.tensors import Naming
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.settings import Settings
from tests.backends.toys import error, run, scored, some_tokens

TOLERANCE = 0.08  # Both sides round to 16 bits, which comes to about 0.03 over 32 layers.
NAMING = Naming(
    layers="model.layers",
    names={
        "embedding": "model.embed_tokens",
        "attention_norm": "input_layernorm",
        **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
        "attention_output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    tied=False,
)


@pytest.fixture(scope="module")
def config(device):
    return LLAMA_8B if device.type == "cuda" else TINY


@pytest.fixture(scope="module")
def tokens(config):
    return some_tokens(3000 if config is LLAMA_8B else 280, model=describe(config))


@pytest.fixture(scope="module")
def expected(config, tokens, device):
    model = describe(config)
    with device:
        settings = AutoConfig.for_model(**copy.deepcopy(config))
        oracle = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    weights, theirs = SeededWeights(model), oracle.state_dict()
    for name, shape in model.weight_shapes().items():
        theirs[NAMING.of(name)].copy_(torch.from_numpy(weights.read(name, 0, shape[0])).to(device))
    with torch.no_grad():
        return oracle(torch.tensor([tokens], device=device)).logits[0].cpu().float().numpy()


@pytest.fixture(scope="module")
def backend(config, choose, expected):
    """It comes after transformers' model has gone, and sizes its pool as a server does."""
    gc.collect()
    large = config is LLAMA_8B
    settings = Settings(max_num_batched_tokens=2048 if large else 128)
    choice = choose("bf16" if large else "f16")
    return start_on_torch([seeded_checkpoint(describe(config))], choice, settings).backends[0]


@pytest.fixture
def on_a_card(device):
    if device.type != "cuda":
        pytest.skip("It takes a CUDA device.")


def test_a_prompt_and_its_reply_get_the_logits_of_transformers(backend, config, tokens, expected):
    last_pages, end = range(backend.pages - pages_for(len(tokens)), backend.pages), len(tokens)
    spans = [(0, end - 36), (end - 36, end - 4), (end - 4, end - 1), (end - 1, end)]
    segments = [scored(tokens, last_pages, *span) for span in spans]
    logits = [run(backend, [segment], model=describe(config))[1] for segment in segments]
    assert error(np.concatenate(logits), expected) < TOLERANCE


def test_decodes_at_every_depth_share_a_step_with_a_prefill(backend, config, tokens, expected):
    count = pages_for(len(tokens))
    backend.run(Step([Segment(0, 0, tokens, range(count))]))
    depths = [16 * page for page in range(1, count, max(3, count // 40))]
    decodes = [scored(tokens, [*range(at // 16), count + at // 16], at, at + 1) for at in depths]
    prompt = scored(tokens, range(2 * count, 3 * count), 0, 70)
    _, logits = run(backend, [*decodes, prompt], model=describe(config))
    assert error(logits, expected[[*depths, *range(70)]]) < TOLERANCE


@pytest.mark.usefixtures("on_a_card")
def test_the_pool_takes_most_of_the_free_memory(backend, device):
    assert backend.pages * backend.page_bytes > free_bytes(device)


@pytest.mark.usefixtures("on_a_card")
def test_nothing_is_compiled_or_captured_after_warm_up(backend, tokens, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it))
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    for count in (1, 3, 16, 33, 700, 2500):
        draws = [Draw(Sampling(top_p=0.9, top_logprobs=2), 0)] * min(count, 70)
        backend.run(Step([Segment(0, count % 7, tokens[:count], range(200), draws)]))
    assert not compiled
