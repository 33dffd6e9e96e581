import asyncio
import json
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from benchmarks import compare, yardstick
from benchmarks.yardstick import Client, Conversation, Prose, Reply

ROLE = {"choices": [{"delta": {"role": "assistant"}}]}
WORD = {"choices": [{"delta": {"content": "Hi"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


async def reply_to(events, status):
    async def models(_):
        return web.json_response({"data": [{"id": "scripted"}]})

    async def chat(_):
        return web.Response(
            text="".join(f"data: {json.dumps(e)}\n\n" for e in events), status=status
        )

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    async with LoopbackServer(app) as server, Client(str(server.make_url(""))) as client:
        return await client.chat(yardstick.user("Hello"), 2)


@pytest.mark.parametrize(
    ("events", "status", "answered"),
    [
        ([ROLE, WORD, END], 200, True),
        ([ROLE], 200, False),
        ([ROLE, WORD], 200, False),
        ([WORD, {"error": {"message": "The engine died."}}], 200, False),
        ([WORD, END], 429, False),
    ],
)
def test_only_a_whole_reply_has_a_first_token(events, status, answered):
    reply = asyncio.run(reply_to(events, status))
    assert math.isfinite(reply.ttft_ms) == answered
    assert bool(reply.error) != answered


def test_shedding_load_does_not_lower_a_percentile():
    replies = [Reply(ttft_ms=10), Reply(error="429"), Reply(error="429")]
    figures = yardstick.summarize([(Conversation("short", []), replies)])["short"]
    assert (figures["ttft_p50_ms"], figures["errors"]) == (math.inf, 2)


def test_a_seed_repeats_a_passage_but_for_its_tag():
    passages = [Prose(seed=3).passage(2000).split(maxsplit=1) for _ in range(4)]
    tags, texts = map(set, zip(*passages, strict=True))
    assert len(texts) == 1 < len(tags)


def test_the_readme_sets_the_median_round_against_the_best_peer():
    def round_of(**ttfts_ms):
        return {
            name: {"prompt_512": {"ttft_p50_ms": ttft_ms, "prompt_tokens": 500}}
            for name, ttft_ms in ttfts_ms.items()
        }

    rounds = [
        round_of(Firstword=100, slow=math.inf, quick=250),
        round_of(Firstword=900, slow=math.inf, quick=300),
        round_of(Firstword=200, slow=10, quick=1500),
    ]
    workload = compare.Workload.parse("cold", "owner/large", "owner/small")
    full, headlines = compare.tables({workload: rounds}, ["slow", "quick"])
    ratio = "1.50\N{MULTIPLICATION SIGN}"
    assert full.endswith(f"| `cold` | large | TTFT, 500 tokens | 200 | no answer | 300 | {ratio} |")
    assert headlines.endswith(f"500-token prompt | large | 200 | 300 (quick) | {ratio} |")
