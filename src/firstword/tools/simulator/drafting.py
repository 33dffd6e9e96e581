"""A drafter that is right as often as the real one was measured to be."""

import random
from collections.abc import Callable, Sequence

from firstword.serving.engine.speculation.drafter import Draft, HitRate
from firstword.serving.scheduling.draft_budget import DraftBudget
from firstword.serving.scheduling.task import Task
from firstword.tools.simulator.prompts import REPLY_TOKEN, WRONG_TOKEN
from firstword.tools.simulator.speed import DraftProfile


class ChanceDrafter:
    def __init__(self, profile: DraftProfile, chance: random.Random) -> None:
        self._profile, self._chance = profile, chance
        share, hit = profile.accepted_share, profile.hit_chance
        # A draft gains hit / (1 - hit) tokens, so this share of steps must have one.
        self._draft_share = share / (1 - share) * (1 - hit) / hit

    def extend(
        self, drafts: Sequence[Draft], budget: DraftBudget, interrupted: Callable[[], bool]
    ) -> float:
        rate, drafting_s = HitRate(self._profile.hit_chance), self._profile.drafting_s
        for draft in drafts:
            if self._chance.random() < self._draft_share:
                while draft.allows(rate, budget, drafting_s):
                    token = REPLY_TOKEN if self._chance.random() < rate.chance else WRONG_TOKEN
                    draft.add(token, rate, budget, drafting_s)
        return drafting_s * max(len(draft.tokens) for draft in drafts)

    def forget(self, task: Task) -> None:
        pass
