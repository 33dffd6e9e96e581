"""First tokens with and without a live tuner's search beside the server, in alternating rounds.

python benchmarks/autotune_cost.py --rate 3
"""

import argparse
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import psutil
from clients import show
from servers import SMALL, firstword, running

from firstword.bench import Load, Target, Traffic, bench
from firstword.serving.assembly import build_runtime
from firstword.settings import Settings
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.simulator.clients import simulate
from firstword.tools.tuning.goal import Goal
from firstword.tools.tuning.live import search
from firstword.tools.tuning.windows import open_source

SETTINGS, GOAL = Settings(model=SMALL), Goal(target=Target())


@contextmanager
def searching(question: search.Question, used_s: list[float]) -> Iterator[None]:
    """The tuner's own process, with a search that outlasts the round."""
    with subprocess.Popen(
        [sys.executable, "-m", search.__name__], stdin=subprocess.PIPE
    ) as process:
        search.yield_to_others(process.pid)
        process.stdin.write(pickle.dumps(question))
        process.stdin.close()
        try:
            yield
            assert process.poll() is None, "the search ended early"
            used_s.append(psutil.Process(process.pid).cpu_times().user)
        finally:
            process.kill()


def main(rate: float, rounds: int, seconds: float) -> None:
    speed = Calibrator(build_runtime, print).speed(SETTINGS)
    [stretch] = open_source(Traffic(preset="chat"), rate, "poisson").stretches(1, 300, unseen=False)
    question = search.Question(SETTINGS, speed, GOAL, simulate(speed, SETTINGS, stretch), 3600)
    records, used_s = {False: [], True: []}, []
    with running(firstword(SMALL)) as server:
        for number in range(rounds):
            for searches in (False, True)[:: -1 if number % 2 else 1]:
                with searching(question, used_s) if searches else nullcontext():
                    traffic, load = (
                        Traffic(preset="chat", seed=number),
                        Load(rate=rate, duration_s=seconds),
                    )
                    records[searches] += (
                        bench(server.url, traffic=traffic, load=load).runs[0].records
                    )
    for percentile in (50, 95):
        alone_ms, beside_ms = map(replace(GOAL, percentile=percentile).ttft_ms, records.values())
        show(
            f"p{percentile}", alone_ms=alone_ms, searching_ms=beside_ms, ratio=beside_ms / alone_ms
        )
    show("search", processor_s=sum(used_s), requests=len(records[True]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=10)
    main(**vars(parser.parse_args()))
