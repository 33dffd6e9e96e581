"""Drafts with a smaller model, which samples with the same Gumbel noise as the target model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

from firstword.errors import FirstwordError
from firstword.serving.backends import Backend
from firstword.serving.engine.speculation.drafter import Draft, HitRate
from firstword.serving.models.checkpoint import Checkpoint
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.draft_budget import DraftBudget
from firstword.serving.scheduling.prefix_tree import Node, common_prefix_length
from firstword.serving.scheduling.step import Draw, Sample, Segment, Step, StepResult
from firstword.serving.scheduling.task import Task

_LARGEST_SIZE_GAP = 1024  # Between the two vocabularies, which models pad differently.
_CONFIDENCE_BANDS = 8
_PREFILL_SHARE = 0.7  # This model's prefill may delay a step by this share of the step's time.
_HOPED_SAVING = 0.3  # Prefill only if it costs < this * step time * tokens still to come.
# Once drafts stop paying, drafting pauses and is tried again later. A trial must first prefill the
# tokens that it missed, so the pause doubles each time, between these numbers of steps.
_LEAST_PAUSE, _LONGEST_PAUSE = 48, 1536
_MASK_PADDING = bytes(_LARGEST_SIZE_GAP // 8)


def check_vocabularies(large: Checkpoint, small: Checkpoint) -> None:
    theirs = small.tokenizer.get_vocab(with_added_tokens=False)
    sizes = [c.architecture.vocabulary_size for c in (large, small)]
    if abs(sizes[0] - sizes[1]) > _LARGEST_SIZE_GAP:
        reason = f"it has {sizes[1]:,} tokens, and the other {sizes[0]:,}"
    elif differing := [t for piece, t in theirs.items() if large.tokenizer.id_to_token(t) != piece]:
        reason = (
            f"{len(differing):,} of its tokens stand for other text, first token {min(differing)}"
        )
    else:
        return
    raise FirstwordError(
        f"{small.name} cannot draft for {large.name}, as their vocabularies differ: {reason}."
    )


@dataclass(slots=True)
class _Computed:
    """What this model has KV for, of one task: everything before `start`, and then `tokens`."""

    start: int = 0
    tokens: Sequence[int] = ()
    pages: Sequence[int] = field(default_factory=list)
    shared_pages: int = 0  # How many have been entered in `_full_pages`.


class SmallModelDrafter:
    """Its backend has a KV pool of its own, under the page numbers of the large model's."""

    def __init__(self, backend: Backend, cost: CostModel, vocabulary_size: int) -> None:
        """`vocabulary_size` is the lesser of the two models'."""
        self.rate = HitRate(0.7)
        self._backend, self._cost, self._vocabulary_size = backend, cost, vocabulary_size
        bands = range(1, _CONFIDENCE_BANDS + 1)
        self._rates = [HitRate(0.2 + 0.75 * band / _CONFIDENCE_BANDS) for band in bands]
        self._computed: dict[int, _Computed] = {}
        self._full_pages: dict[int, Node] = {}  # Whose tokens each page of this pool holds.
        self._idle_steps, self._pause = 0, _LEAST_PAUSE

    def extend(
        self, drafts: Sequence[Draft], budget: DraftBudget, interrupted: Callable[[], bool]
    ) -> float:
        began_s = perf_counter()
        self._idle_steps += 1
        on_trial = self._idle_steps > self._pause
        rate = HitRate(1.0) if on_trial else self.rate
        drafts = self._caught_up(self._promising(drafts, rate, budget), budget)
        if drafts:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if on_trial else _LEAST_PAUSE
        while drafts and not interrupted():
            self._idle_steps = 0
            self._draft(drafts, budget)
            drafts = self._promising(drafts, self.rate, budget)
        return perf_counter() - began_s

    def forget(self, task: Task) -> None:
        self._computed.pop(task.id, None)

    def _promising(
        self, drafts: Sequence[Draft], rate: HitRate, budget: DraftBudget
    ) -> list[Draft]:
        shape = StepShape()
        for draft in drafts:
            shape = shape.plus(draft.position - 1, 1, 1)
        each_s = self._cost.seconds(shape) / max(1, len(drafts))
        return [draft for draft in drafts if draft.allows(rate, budget, each_s)]

    def _caught_up(self, drafts: Sequence[Draft], budget: DraftBudget) -> list[Draft]:
        """Those that it can draft for now. It prefills a chunk of one other's prompt."""
        ready, prefill_s = [], _PREFILL_SHARE * budget.plain_s
        for draft in drafts:
            task, known = draft.task, self._known(draft)
            needed_s = self._cost.prefill_s(known, draft.position - 1)
            if needed_s <= prefill_s:
                ready.append(draft)
                prefill_s -= needed_s
            elif needed_s < _HOPED_SAVING * budget.plain_s * task.expected_tokens:
                most = len(task.tokens) - 1 - known
                if count := self._cost.tokens_within(prefill_s, StepShape(), known, most):
                    self._run([self._segment(draft, known, known + count, [])])
                    prefill_s = 0
        return ready

    def _draft(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        began_s = perf_counter()
        segments = [self._segment(d, self._known(d), d.position, [self._draw(d)]) for d in drafts]
        samples = self._run(segments)
        each_s = (perf_counter() - began_s) / len(drafts)
        for draft, (sample,) in zip(drafts, samples, strict=True):
            band = min(int(math.exp(sample.logprob) * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
            draft.predict(sample.token, self.rate)
            draft.predict(sample.token, self._rates[band])
            if sample.token < self._vocabulary_size and draft.allows(self._rates[band], budget):
                draft.add(sample.token, self._rates[band], budget, each_s)
            else:
                draft.room = 0

    def _draw(self, draft: Draft) -> Draw:
        size, constraint = self._vocabulary_size, draft.task.request.constraint
        mask = constraint.masks(draft.tokens)[-1] if constraint else None
        draw = draft.task.draw(draft.tokens, mask and mask + _MASK_PADDING)
        return replace(
            draw,
            sampling=replace(draw.sampling, top_logprobs=0),
            adjustments={token: by for token, by in draw.adjustments.items() if token < size},
            repeated=[token for token in draw.repeated if token < size],
        )

    def _segment(self, draft: Draft, start: int, end: int, draws: Sequence[Draw]) -> Segment:
        task = draft.task
        drafted = draft.tokens[max(0, start - len(task.tokens)) :]
        tokens = [*task.tokens[start:end], *drafted][: end - start]
        computed = self._computed[task.id]
        if start <= len(task.tokens):
            computed.start, computed.tokens = start, tokens
        else:
            computed.tokens = [*computed.tokens[: start - computed.start], *tokens]
        computed.pages = task.page_table.pages.copy()
        return Segment(
            task.id, start, [t % self._vocabulary_size for t in tokens], computed.pages, draws
        )

    def _known(self, draft: Draft) -> int:
        """How many of the task's tokens and its draft's this model has keys and values for."""
        task, size = draft.task, self._backend.page_tokens
        computed = self._computed.setdefault(task.id, _Computed())
        wanted = [
            *task.tokens[computed.start : computed.start + len(computed.tokens)],
            *draft.tokens,
        ]
        known = computed.start + common_prefix_length(computed.tokens, wanted)
        if task.page_table.pages[: len(computed.pages)] != computed.pages:
            known = min(known, size * common_prefix_length(task.page_table.pages, computed.pages))
        full = task.page_table.nodes[: task.computed // size]
        for node in full[computed.shared_pages : known // size]:
            self._full_pages[node.page] = node
        computed.shared_pages = min(len(full), known // size)
        for node in full[known // size :]:  # Another task may have computed them.
            if self._full_pages.get(node.page) is not node:
                break
            known = (known // size + 1) * size
        return min(known, draft.position - 1)

    def _run(self, segments: Sequence[Segment]) -> Sequence[Sequence[Sample]]:
        began_s = perf_counter()
        result = self._backend.run(Step(segments))
        assert isinstance(result, StepResult)
        self._cost.observe(StepShape.of(segments), perf_counter() - began_s)
        return result.samples
