"""The simulator against real runs of the same traffic, at shares of each workload's capacity.

python benchmarks/simulator.py --seconds 30
"""

import argparse
from statistics import median

from clients import show
from servers import SMALL

from firstword.records.summary import Target
from firstword.serving.assembly import build_runtime
from firstword.settings import Settings
from firstword.tools.bench.plan import Load, Point, Traffic
from firstword.tools.launching import own_command
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.simulator.clients import TrafficWindow, simulate
from firstword.tools.simulator.runs import Simulation
from firstword.tools.tuning.goal import Goal
from firstword.tools.tuning.rounds import Tester

# A workload's first-token target must be within reach when nobody waits, or it has no capacity.
TARGETS_S = {"chat": 0.8, "voice": 0.8, "rag": 3.0, "agent": 0.8, "mixed": 3.0}
NOISE_SEEDS = 2


def main(presets: list[str], shares: list[float], seconds: float, seed: int) -> None:
    for name in presets:
        settings = Settings(model=SMALL, ttft_s=TARGETS_S[name])
        calibrator = Calibrator(build_runtime, lambda _: None, afresh=True)
        speed = calibrator.speed(settings)
        workload, target = (
            Traffic(preset=name, seed=seed).workload(),
            Target(1000 * TARGETS_S[name]),
        )
        search = Load(find_capacity=True, duration_s=seconds)
        capacity = Simulation(speed, settings, workload).find_capacity(search).capacities[0].rate
        for share in shares:
            rate = share * capacity
            point = Point(rate=rate, arrivals="poisson", requests=round(rate * seconds))
            stretch = TrafficWindow(workload, point, seed)
            real = Tester(Goal(target=target)).run(own_command(settings), stretch).records
            # A shared machine's speed drifts, so steps are timed just before a run and just after.
            before, speed = speed, calibrator.speed(settings, like=speed)
            runs = [
                simulate(each, settings, stretch, noise_seed=n)
                for each in (before, speed)
                for n in range(NOISE_SEEDS)
            ]
            figures = {"drift": speed.steps.layers_s[9] / before.steps.layers_s[9] - 1}
            for percentile in (50, 95):
                ttft_ms = Goal(target=target, percentile=percentile).ttft_ms
                real_ms, simulated_ms = ttft_ms(real), median(map(ttft_ms, runs))
                figures[f"p{percentile}"] = [round(real_ms), round(simulated_ms)]
                figures[f"p{percentile}_error"] = simulated_ms / real_ms - 1
            show(name, share=share, rate=rate, requests=len(real), **figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=TARGETS_S, default=list(TARGETS_S))
    parser.add_argument("--shares", type=float, nargs="+", default=[0.3, 0.6, 0.85])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
