"""The search for the highest rate that meets a target: double or halve, then bisect."""

import math
from dataclasses import dataclass

from firstword.tools.bench.results import Capacity

_BISECTIONS = 3  # They narrow a factor of two to 9%.
_HALVINGS = 4


@dataclass
class CapacitySearch:
    first_rate: float
    max_rate: float
    passed_rate: float | None = None
    failed_rate: float | None = None
    tester_limited: bool = False
    _bisections: int = 0

    def next_rate(self) -> float | None:
        passed, failed = self.passed_rate, self.failed_rate
        if self.tester_limited:
            return None
        if passed and failed:
            middle = float(f"{math.sqrt(passed * failed):.3g}")
            return middle if self._bisections < _BISECTIONS else None
        if passed:
            return min(2 * passed, self.max_rate) if passed < self.max_rate else None
        if failed:
            return failed / 2 if failed > self._start / 2**_HALVINGS else None
        return self._start

    def learn(self, rate: float, *, passed: bool, tester_limited: bool = False) -> None:
        """The tester's lag can only make a server look worse, so a pass stands in spite of it."""
        self._bisections += bool(self.passed_rate and self.failed_rate)
        if passed:
            self.passed_rate = rate
        elif tester_limited:
            self.tester_limited = True
        else:
            self.failed_rate = rate

    def capacity(self, endpoint: str, share: float) -> Capacity:
        passed, failed, limited = self.passed_rate, self.failed_rate, self.tester_limited
        return Capacity(
            endpoint=endpoint, share=share, rate=passed, failed_rate=failed, tester_limited=limited
        )

    def costliest_rates(self) -> list[float]:
        """An upper bound for pricing: no search takes more steps, or higher rates, than these."""
        doublings = math.ceil(math.log2(self.max_rate / self._start))
        rising = [self._start * 2**step for step in range(doublings)]
        return [*[self._start] * _HALVINGS, *rising, *[self.max_rate] * (1 + _BISECTIONS)]

    @property
    def _start(self) -> float:
        return min(self.first_rate, self.max_rate)
