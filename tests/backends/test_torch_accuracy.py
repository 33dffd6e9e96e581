"""The torch backend, on the CPU with its reference kernels, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from firstword import Engine
from firstword.serving.backends.choice import OnTorch
from firstword.serving.backends.torch.start import start_on_torch
from firstword.serving.models.loading import load_checkpoint
from firstword.settings import Settings
from tests.backends.test_contract import expected
from tests.backends.toys import TOLERANCES, TOY, error, prefill_in_chunks, some_tokens, start_torch
from tests.models.toy_models import CONFIGS, TOKENS, make_model, save, their_logits


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_gives_the_logits_of_transformers(name, tmp_path):
    oracle = make_model(CONFIGS[name])
    checkpoint = load_checkpoint(str(save(oracle, tmp_path)))
    started = start_on_torch([checkpoint], OnTorch("cpu", "f32", triton=False), Settings())
    ours = prefill_in_chunks(
        started.backends[0], TOKENS, [0, 13, 149, 150], checkpoint.architecture
    )
    assert error(ours, their_logits(oracle)) < 1e-4


@pytest.mark.parametrize("precision", ["f16", "bf16", "fp8"])
def test_each_precision_rounds_as_much_as_it_should(precision):
    backend = start_torch(TOY, OnTorch("cpu", precision, triton=False))
    found = error(prefill_in_chunks(backend, some_tokens(90), [0, 89, 90]), expected())
    assert TOLERANCES[precision] / 6 < found < TOLERANCES[precision] / 1.5


def test_greedy_replies_are_those_of_transformers(small_model):
    """Through the whole engine. The second prompt starts like the first, and yields drafts."""
    oracle = AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(small_model)
    with Engine(small_model, backend="torch", device="cpu", precision="f32") as engine:
        for question in ("What is a lighthouse?", "Repeat this: the wind, the oil and the ships"):
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            theirs = oracle.generate(**prompt, max_new_tokens=10, do_sample=False)[0]
            reply = engine.generate(chat, max_tokens=10, temperature=0)
            assert reply.text == tokenizer.decode(
                theirs[reply.prompt_tokens :], skip_special_tokens=True
            )
    assert reply.cached_tokens > 16
