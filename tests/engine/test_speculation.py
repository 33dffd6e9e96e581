from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from firstword.errors import FirstwordError
from firstword.serving.engine import grammars
from firstword.serving.engine.speculation.small_model import check_vocabularies
from firstword.serving.scheduling.cost import CostModel
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.text.layout import OutputConstraints, Schema

COUNTING = "north east south west up down " * 4 + "north east"
OPEN_ENDED = "The oldest town on the island"
GREEDY = Sampling(temperature=0, top_logprobs=2)
SAMPLED = Sampling(temperature=0.8, top_k=50, seed=3, presence_penalty=0.2, top_logprobs=2)


@pytest.fixture
def self_drafting(engine, small_model, monkeypatch):
    """The model drafts for itself, so drafts hit. Costs are fixed so that it always tries."""

    monkeypatch.setattr(CostModel, "observe", lambda *_: None)

    def start(**settings):
        running = engine(draft_model=small_model, **settings)
        running.scheduler.cost.weights_s = 10.0
        return running

    return start


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED])
def test_lookup_changes_no_token_and_no_logprob(engine, plain, sampling):
    running = engine()
    prompts = [COUNTING, OPEN_ENDED, COUNTING[6:]]
    replies = [
        pending.finish() for pending in [running.start(p, 40, sampling=sampling) for p in prompts]
    ]
    assert [r.samples for r in replies] == [
        plain.ask(p, 40, sampling=sampling).samples for p in prompts
    ]
    assert sum(reply.summary.timings.accepted_tokens for reply in replies) > 0


def test_an_earlier_reply_is_a_source_only_within_its_partition(engine):
    running = engine()
    first, stranger, again = (
        running.ask(
            OPEN_ENDED, 40, sampling=SAMPLED, partition=name
        ).summary.timings.accepted_tokens
        for name in "aba"
    )
    assert max(first, stranger) < 10 < 25 < again


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED])
def test_a_draft_model_draws_what_the_target_draws(self_drafting, plain, sampling):
    running = self_drafting()
    for prompt in (
        OPEN_ENDED,
        f"{OPEN_ENDED} is a port, and the second oldest town on it is not. It",
    ):
        options = {"sampling": sampling, "ignore_eos": True}
        reply = running.ask(prompt, 40, partition=prompt, **options)
        assert reply.samples == plain.ask(prompt, 40, **options).samples
        assert reply.summary.timings.accepted_tokens > 30


def test_a_draft_model_drafts_within_a_grammar(self_drafting, plain, monkeypatch):
    def constrained(running):
        schema = Schema({"type": "array", "items": {"type": "integer"}, "minItems": 12})
        constraints = OutputConstraints(answer=schema)
        return running.ask(OPEN_ENDED, 20, sampling=SAMPLED, constraints=constraints)

    monkeypatch.setattr(grammars, "GRACE_S", 60)  # Or a busy machine would drop drafts.
    reply = constrained(self_drafting())
    assert reply.samples == constrained(plain).samples
    assert reply.text.lstrip().startswith("[")
    assert reply.summary.timings.accepted_tokens > 8


def test_a_draft_model_follows_shared_pages_and_preemption(self_drafting, plain):
    running = self_drafting(cache_bytes=4 * 10**6)
    prompts = [f"{COUNTING}. {OPEN_ENDED} of {name}" for name in ("Skye", "Malta", "Crete")]
    replies = [
        p.finish()
        for p in [running.start(p, 60, sampling=SAMPLED, ignore_eos=True) for p in prompts]
    ]
    assert running.scheduler.preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.samples == plain.ask(prompt, 60, sampling=SAMPLED, ignore_eos=True).samples
        assert reply.summary.timings.accepted_tokens > 35


@pytest.mark.parametrize("options", [{"max_tokens": 7}, {"max_tokens": 40, "stops": ["n nor"]}])
def test_drafts_never_run_past_a_stop_or_a_limit(engine, plain, options):
    ours, theirs = (e.ask(COUNTING, sampling=GREEDY, **options) for e in (engine(), plain))
    assert (ours.text, ours.samples) == (theirs.text, theirs.samples)
    assert ours.summary.output_tokens == theirs.summary.output_tokens < 10
    assert ours.summary.timings.accepted_tokens > 0


def test_a_draft_model_with_another_vocabulary_is_refused(plain):
    ours = plain.processor.checkpoint
    smaller = replace(ours, architecture=replace(ours.architecture, vocabulary_size=32_000))
    with pytest.raises(FirstwordError, match="it has 32,000 tokens, and the other 49,152"):
        check_vocabularies(ours, smaller)
    foreign = replace(ours, tokenizer=Tokenizer(WordLevel({"<|endoftext|>": 0, "salut": 1})))
    with pytest.raises(FirstwordError, match="stand for other text, first token 1"):
        check_vocabularies(ours, foreign)
