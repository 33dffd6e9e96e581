"""What each lever contributes, by switching it off: phone calls beside unseen documents.

python benchmarks/levers.py --text wikitext2_test.txt > levers.jsonl
python benchmarks/levers_chart.py levers.jsonl docs/levers.svg
"""

import argparse
import asyncio
import sys
from pathlib import Path

from clients import Client, Prose, Reply, assistant, percentile, show, system, user
from servers import SMALL, firstword, running

# The server has no flag for steps without a bound, as nobody should run it so.
_UNCHUNKED = (
    "from firstword.serving.scheduling.policies import POLICIES, Deadline; "
    "from firstword.cli import main; "
    "POLICIES['deadline'] = Deadline(step_s=1e3, pace_margin=1e4); main()"
)
SETUPS = {
    "default": firstword(SMALL),
    "no read-ahead": firstword(SMALL),
    "hrrn": firstword(SMALL, "--policy hrrn"),
    "fcfs": firstword(SMALL, "--policy fcfs"),
    "no chunking": f'{sys.executable} -c "{_UNCHUNKED}" serve {SMALL} --port {{port}} '
    "--max-num-batched-tokens 8192",
    "no prefix cache": firstword(SMALL),
}
TURNS, SPEAKING_S, CALLS_A_DOCUMENT = 3, 1.5, 6


async def call(client: Client, setup: str, name: str, agent: str, turns: list[str]) -> list[Reply]:
    messages, replies = system(agent), []
    for number, turn in enumerate(turns):
        words, drafts = turn.split(), []
        for heard in (len(words) // 2, len(words) - 2):
            if setup not in ("no read-ahead", "no prefix cache"):
                draft = messages + user(" ".join(words[:heard]))
                drafts.append(asyncio.create_task(client.chat(draft, 0, prompt_cache_key=name)))
            await asyncio.sleep(SPEAKING_S / 2)
        messages += user(turn)
        salt = f"{name} {number}" if setup == "no prefix cache" else ""
        options = {"ignore_eos": True, "prompt_cache_key": name, "cache_salt": salt}
        replies.append(await client.chat(messages, 24, **options))
        messages += assistant(replies[-1].text)
        await asyncio.gather(*drafts)
    return replies


async def measure(text: Path, setup: str, rate: float, seconds: float, seed: int) -> None:
    async def after(delay_s: float, work):
        await asyncio.sleep(delay_s)
        return await work

    prose = Prose(text, seed)
    agents, draw = [prose.passage(400) for _ in range(3)], prose.random
    with running(SETUPS[setup]) as server:
        async with Client(server.url) as client:
            for agent in agents:
                await client.chat(system(agent) + user("Hello"), 1)
            calls, documents = [], []
            starts_s = sorted(draw.uniform(0, seconds) for _ in range(round(rate * seconds)))
            for index, start_s in enumerate(starts_s):
                turns = [prose.passage(draw.randint(20, 70)) for _ in range(TURNS)]
                calls.append(
                    after(start_s, call(client, setup, str(index), draw.choice(agents), turns))
                )
                if index % CALLS_A_DOCUMENT == 2:
                    documents.append(after(start_s, client.chat(user(prose.passage(1500)), 24)))
            called, read = await asyncio.gather(asyncio.gather(*calls), asyncio.gather(*documents))
    turns = [reply for replies in called for reply in replies]
    ttfts_ms = [reply.ttft_ms for reply in turns]
    show(
        setup,
        calls_a_second=rate,
        turns=len(turns),
        p50_ms=percentile(ttfts_ms, 0.5),
        p95_ms=percentile(ttfts_ms, 0.95),
        on_target=sum(reply.on_target for reply in turns) / len(turns),
        document_p50_ms=percentile([reply.ttft_ms for reply in read], 0.5),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.6, 1.2, 1.8])
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    given = parser.parse_args()
    for rate in given.rates:
        for setup in given.setups:
            asyncio.run(measure(given.text, setup, rate, given.seconds, given.seed))
