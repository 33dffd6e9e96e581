"""How often the gates pass a candidate that is the same as the current settings.

python benchmarks/false_wins.py --simulated 300 --real 2
"""

import argparse
import random

from clients import show
from servers import SMALL

from firstword.records.summary import Target
from firstword.serving.assembly import build_runtime
from firstword.settings import Settings
from firstword.tools.bench.plan import Traffic
from firstword.tools.launching import own_command
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.simulator.clients import simulate
from firstword.tools.tuning.ab_test import ROUNDS, ABTest, Contender
from firstword.tools.tuning.gates import traffic_gates
from firstword.tools.tuning.goal import Goal
from firstword.tools.tuning.rounds import Tester
from firstword.tools.tuning.windows import open_source

SETTINGS, GOAL = Settings(model=SMALL), Goal(target=Target())
STRETCHES, REPEATS = 24, 6


def simulated_trials(trials: int, rate: float) -> None:
    """Each trial draws its rounds from a pool of runs, with the noise that was measured here."""
    speed, draw = Calibrator(build_runtime, print).speed(SETTINGS), random.Random(0)
    source = open_source(Traffic(preset="chat"), rate, "poisson")
    pool = [
        [simulate(speed, SETTINGS, each, noise_seed=draw.getrandbits(32)) for _ in range(REPEATS)]
        for each in source.stretches(STRETCHES, 25, unseen=True)
    ]

    def contest() -> list:
        return [draw.sample(runs, 2) for runs in draw.sample(pool, ROUNDS)]

    def live_trial() -> list:
        runs = [draw.choice(each) for each in draw.sample(pool, 2 * ROUNDS)]
        return list(zip(runs[::2], runs[1::2], strict=True))

    for rounds in (contest, live_trial):
        verdicts = (traffic_gates(GOAL, *zip(*rounds(), strict=True)) for _ in range(trials))
        changes = sum(all(gate.passed for gate in gates) for gates in verdicts)
        show(f"simulated {rounds.__name__}", trials=trials, changes=changes)


def real_trial(seed: int, rate: float, seconds: float) -> None:
    current, twin = (Contender(name, own_command(SETTINGS)) for name in ("current", "twin"))
    source = open_source(Traffic(preset="mixed", seed=seed), rate, "poisson")
    ABTest(GOAL, source, Tester(GOAL), lambda _: None).challenge(current, [twin], seconds)
    show("real contest", changed=twin.wins, gain=twin.gates[-1].evidence)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, default=1000)
    parser.add_argument("--real", type=int, default=2)
    parser.add_argument("--rate", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=100)
    given = parser.parse_args()
    if given.simulated:
        simulated_trials(given.simulated, given.rate)
    for number in range(given.real):
        real_trial(number, given.rate, given.seconds)
