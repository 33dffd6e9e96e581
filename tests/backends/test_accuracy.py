import pytest
import torch
from transformers import AutoModelForCausalLM

from firstword.serving.backends.cpu import _native

STORY = """A lighthouse keeper on the northern coast kept a diary for thirty-one years. Most
entries capture only the wind, the oil that was burned and the ships that passed, but in the
winter of 1904 he began to describe the birds that struck the lantern at night. He weighed them,
sketched their wings, and sent the notes to a museum, where they lay unread until a student
needed the box. Her count of 4,212 birds is now the earliest evidence that fog, and not the
light alone, draws migrants down.

To repeat the study, you would need three things: a fixed lamp, a weather log, and patience.
Sort the nights by visibility, then compare the totals. In Python:
`nights.groupby("fog").birds.mean()`. What would you expect to find if the moon mattered more
than the fog? Think about it before reading on."""


@pytest.fixture(scope="module")
def tokens(model):
    return model.vocabulary.encode(f"{STORY}\n\n{STORY[::-1][:200]}")[:280]


@pytest.fixture(scope="module")
def reference(small_model, tokens):
    oracle = AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    with torch.inference_mode():
        return oracle(torch.tensor([tokens])).logits[0]


def mean_kl(reference, logits):
    ours, theirs = torch.from_numpy(logits).log_softmax(-1), reference.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def test_f32_gives_the_logits_of_transformers(model, tokens, reference):
    assert len(tokens) > 256, "the prompt must cross a span of attention"
    logits = model.logits(model.backend("f32"), tokens)
    torch.testing.assert_close(torch.from_numpy(logits), reference, atol=0.03, rtol=0)
    assert mean_kl(reference, logits) < 1e-6


@pytest.mark.parametrize(("precision", "bound"), [("q8", 0.004), ("q4", 0.08)])
def test_quantized_weights_stay_close_to_transformers(model, tokens, reference, precision, bound):
    backend = model.backend(precision, kv_precision="q16")  # The next test adds 8-bit KV.
    assert mean_kl(reference, model.logits(backend, tokens)) < bound


def test_eight_bit_kv_is_the_default_and_costs_little(model, tokens, reference):
    usual, fine = model.backend(), model.backend(kv_precision="q16")
    assert "q8 KV" in usual.description
    assert usual.page_bytes < 0.52 * fine.page_bytes
    assert usual.fingerprint != fine.fingerprint
    coarse_kl, fine_kl = (mean_kl(reference, model.logits(b, tokens)) for b in (usual, fine))
    assert coarse_kl < fine_kl + 0.001


@pytest.mark.parametrize("instruction_set", _native.instruction_sets()[1:-1])
def test_lower_instruction_sets_run_it_too(model, tokens, reference, instruction_set, monkeypatch):
    monkeypatch.setenv("FIRSTWORD_KERNELS", instruction_set)
    backend = model.backend()
    assert f" {instruction_set} kernels" in backend.description
    assert mean_kl(reference[:24], model.logits(backend, tokens[:24])) < 0.006
