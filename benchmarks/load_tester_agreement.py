"""Do the load tester and the probe agree with other witnesses, on real servers?

    python benchmarks/load_tester_agreement.py --yardstick yardstick.py \\
        --peer 'llama.cpp=llama-server -m M.gguf -t 2 -fa on -np 1 -c 4096 --port {port}'

Each server gets yardstick.py's `cold` workload, then prompts of the same lengths from the load
tester, and then a probe, whose estimates stand beside the server's own timings.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from servers import SMALL, firstword, named_command, running

from firstword.bench import Endpoint, Load, Traffic, bench
from firstword.tools.bench.probe import ProbePlan, probe


def beside_the_yardstick(url: str, yardstick: Path) -> Iterator[dict]:
    printed = subprocess.check_output([sys.executable, yardstick, url, "cold"])
    for kind, theirs in json.loads(printed).items():
        lengths = {name: theirs[name] for name in ("prompt_tokens", "output_tokens")}
        load = Load(requests=theirs["requests"], warmup=0)
        [run] = bench(url, traffic=Traffic(**lengths), load=load).runs
        figure = "tpot" if kind == "decode" else "ttft"
        ours = getattr(run.summary.latencies, f"{figure}_ms")
        times = {"yardstick": theirs[f"{figure}_p50_ms"], "bench": round(ours["p50"], 1)}
        yield {"figure": f"{figure}_p50_ms", **lengths, **times}


def beside_its_timings(url: str, longest_tokens: int) -> Iterator[dict]:
    found = probe(Endpoint(url), ProbePlan(longest_tokens), lambda _: None)
    prefill, first, repeat = found.prefill, found.cache.first, found.cache.repeat
    alone, *_, crowd = found.queueing.readings
    pairs = {
        "fixed_delay_ms": (prefill.fixed_delay_ms, prefill.server_fixed_delay_ms),
        "prefill_tokens_per_s": (prefill.tokens_per_s, prefill.server_tokens_per_s),
        "cache_saves_ms": (
            first.ttft_ms - repeat.ttft_ms,
            first.server_prefill_ms and first.server_prefill_ms - repeat.server_prefill_ms,
        ),
        f"queue_ms_at_{crowd.users}_users": (crowd.ttft_ms - alone.ttft_ms, crowd.server_queue_ms),
    }
    for figure, (estimate, account) in pairs.items():
        if account is not None:
            yield {"figure": figure, "probe": round(estimate, 1), "timings": round(account, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--yardstick", type=Path, required=True)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--peer", type=named_command, action="append", default=[])
    parser.add_argument("--longest", type=int, default=1024, help="the probe's longest prompt")
    options = parser.parse_args()
    for name, command in [("firstword", firstword(options.model)), *options.peer]:
        with running(command) as server:
            for row in (
                *beside_the_yardstick(server.url, options.yardstick),
                *beside_its_timings(server.url, options.longest),
            ):
                print(json.dumps({"server": name} | row), flush=True)


if __name__ == "__main__":
    main()
