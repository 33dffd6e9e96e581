"""Tunes for one preset, shifts the traffic to the other, tunes again, and compares for real.

python benchmarks/retune.py --rag 0.4 --voice 4 --budget 10m
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from clients import show
from servers import SMALL

from firstword.config_file import settings_from
from firstword.records.summary import Target
from firstword.tools.bench.plan import Traffic
from firstword.tools.launching import own_command
from firstword.tools.tuning.goal import Goal
from firstword.tools.tuning.rounds import Tester
from firstword.tools.tuning.windows import open_source

MORE_LOAD = 1.25


def tune(preset: str, rate: float, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--preset {preset} --rate {rate} --budget {budget} --json".split()
        command = [sys.executable, "-m", "firstword", "tune", SMALL, *flags]
        [verdict] = json.loads(
            subprocess.check_output([*command, "--out", Path(folder, "t.toml")])
        )["engines"]
    show("tuned", preset=preset, rate=rate, verdict=verdict)
    return verdict["changes"] or {}


def main(rag: float, voice: float, budget: str, rounds: int, seconds: float) -> None:
    rates = {"rag": rag, "voice": voice}
    tuned = {name: tune(name, MORE_LOAD * rate, budget) for name, rate in rates.items()}
    tester = Tester(Goal(target=Target()))
    for before, now in (("rag", "voice"), ("voice", "rag")):
        sides = {"stale": (tuned[before], 1.0), "retuned": (tuned[now], MORE_LOAD)}
        records = {name: [] for name in sides}
        for number in range(rounds):
            for name, (changes, load) in list(sides.items())[:: -1 if number % 2 else 1]:
                source = open_source(Traffic(preset=now, seed=1), load * rates[now], "poisson")
                stretch = source.stretches(rounds, round(seconds * rates[now]), unseen=True)[number]
                command = own_command(settings_from({"model": SMALL, **changes}))
                records[name] += tester.run(command, stretch).records
        for name, (_, load) in sides.items():
            figures = {
                f"p{p}_ms": Goal(target=Target(), percentile=p).ttft_ms(records[name])
                for p in (50, 95)
            }
            show(f"{before} to {now}", settings=name, rate=load * rates[now], **figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rag", type=float, required=True, help="Requests a second.")
    parser.add_argument("--voice", type=float, required=True)
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=25)
    main(**vars(parser.parse_args()))
