"""The settings that can change between two steps, as the parts that they stand for."""

from dataclasses import dataclass, replace
from typing import Self

from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel
from firstword.serving.scheduling.planner import Limits
from firstword.serving.scheduling.policies import POLICIES, Deadline, Policy
from firstword.serving.scheduling.scheduler import Scheduler
from firstword.settings import Settings


@dataclass(frozen=True, slots=True)
class Rules:
    policy: Policy
    limits: Limits
    protected_share: float
    speculates: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        policy = POLICIES[settings.policy]
        if isinstance(policy, Deadline):
            policy = replace(
                policy,
                reading_s=settings.step_s,
                streaming_share=settings.streaming_share,
                stretch=settings.short_first,
            )
        limits = Limits(
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.step_tokens,
            max_wait_s=settings.max_wait_s,
        )
        return cls(policy, limits, settings.protected_share, settings.speculate == "auto")

    def scheduler(self, pages: int, page_tokens: int, cost: CostModel) -> Scheduler:
        cache = PrefixCache(pages, page_tokens, self.protected_share)
        return Scheduler(cache, cost, self.policy, self.limits)
