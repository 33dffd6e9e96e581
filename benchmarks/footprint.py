"""What the server costs around its kernels: start-up, memory, Python and HTTP, and planning.

python benchmarks/footprint.py --text wikitext2_test.txt
"""

import argparse
import asyncio
import random
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import psutil
from clients import Client, Prose, percentile, show, user
from servers import MEDIUM, firstword, running

from firstword.serving.backends.cpu.layout import packed_size_bytes
from firstword.serving.models.loading import load_checkpoint
from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.planner import Limits
from firstword.serving.scheduling.policies import POLICIES
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.scheduler import Scheduler
from firstword.serving.scheduling.step import Sample, StepResult


def start_up() -> None:
    starts_s = []
    for _ in range(6):  # The first may have to pack.
        with running(firstword(MEDIUM)) as server:
            starts_s.append(server.start_s)
    show("second start", median_s=median(starts_s[1:]), worst_s=max(starts_s[1:]))


async def repeat_and_memory(prose: Prose) -> None:
    architecture = load_checkpoint(MEDIUM).architecture
    weights_mb = packed_size_bytes(architecture, "q8", tied=True) / 1e6
    cache_mb = 200
    with running(firstword(MEDIUM, f"--cache-memory {cache_mb}MB")) as server:
        async with Client(server.url) as client:
            unseen, repeated = [], []
            for _ in range(3):  # Together they overflow the cache.
                messages = user(prose.passage(2000))
                unseen.append(await client.chat(messages, 1))
                repeated.append(await client.chat(messages, 1))
            filled = await client.metric("kv_cache_filled_perc")
        process = psutil.Process(server.pid)
        resident_mb = process.memory_info().rss / 1e6
        await asyncio.sleep(0.5)
        idle_percent = process.cpu_percent(2)
    unseen_ms, repeated_ms = (median(r.ttft_ms for r in rs) for rs in (unseen, repeated))
    show("repeated prompt", unseen_ms=unseen_ms, repeated_ms=repeated_ms)
    rest_mb = resident_mb - weights_mb - filled * cache_mb
    show("memory", resident_mb=resident_mb, weights_mb=weights_mb, kv_share=filled, rest_mb=rest_mb)
    show("idle", cpu_percent=idle_percent)


async def python_and_http(prose: Prose) -> None:
    """What a client sees, less the time that the same request spent inside the native call."""
    with (
        tempfile.NamedTemporaryFile("r") as steps,
        running(
            f"{sys.executable} {Path(__file__).parent / 'timed_server.py'} {steps.name} "
            f"{MEDIUM} --speculate off --port {{port}}"
        ) as server,
    ):
        async with Client(server.url) as client:
            first_ms, step_ms, native_ms = [], [], []
            for _ in range(25):
                await asyncio.sleep(0.1)
                await client.metric("num_requests_running")  # Has the steps so far written out.
                steps.read()
                reply = await client.chat(user(prose.passage(10)), 24, ignore_eos=True)
                await client.metric("num_requests_running")
                calls_ms = [1000 * float(line) for line in steps]
                first_ms.append(reply.ttft_ms - calls_ms[0])
                native_ms.append(mean(calls_ms[1:24]))
                step_ms.append(reply.tpot_ms - native_ms[-1])
    show(
        "python and http, first token",
        median_ms=median(first_ms),
        p95_ms=percentile(first_ms, 0.95),
    )
    show(
        "python and http, step",
        median_ms=median(step_ms),
        share=median(step_ms) / median(native_ms),
    )


def planning() -> None:
    cost = CostModel(weights_s=4e-3, token_s=5e-4, pair_s=3e-7, key_s=6e-7, output_s=1e-4)
    for name, policy in POLICIES.items():
        draw, now_s, plans_ms = random.Random(0), 0.0, []
        scheduler = Scheduler(PrefixCache(20_000, 16), cost, policy, Limits(max_wait_s=1e9))
        shared = [draw.choices(range(50_000), k=500) for _ in range(3)]
        for _ in range(400):
            while len(scheduler.readers) < 1000:
                prompt = draw.choice(shared) + draw.choices(range(50_000), k=draw.randint(20, 800))
                scheduler.add(Request(prompt=prompt, max_tokens=32, arrival_s=now_s), now_s)
            began_s = perf_counter()
            step = scheduler.plan(now_s)
            plans_ms.append(1000 * (perf_counter() - began_s))
            now_s += cost.seconds(StepShape.of(step.segments))
            samples = [[Sample(7)] * len(segment.draws) for segment in step.segments]
            scheduler.apply(step, StepResult(samples), now_s)
        show(f"planning, {name}", median_ms=median(plans_ms), p99_ms=percentile(plans_ms, 0.99))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    prose = Prose(parser.parse_args().text)
    start_up()
    asyncio.run(repeat_and_memory(prose))
    asyncio.run(python_and_http(prose))
    planning()
