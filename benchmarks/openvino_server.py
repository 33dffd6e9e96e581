"""OpenVINO GenAI's continuous batching, behind the two routes that the yardstick calls.

    python benchmarks/openvino_server.py MODEL_FOLDER PORT

It runs in the peers' environment. Prefix caching and chunked prefill are on. Replies are greedy.
"""

import asyncio
import itertools
import json
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import openvino
import openvino_genai as genai
from aiohttp import web
from openvino_genai.py_openvino_genai import GenerationHandle

CACHE_GB = 4  # As much as Firstword takes by default.


@dataclass
class Job:
    prompt: openvino.Tensor
    max_tokens: int
    emit: Callable[[list[int] | None], object]  # New tokens, or None at the end.
    abandoned: bool = False


class OpenVinoServer:
    def __init__(self, folder: str) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.dynamic_split_fuse = True
        scheduler.cache_size = CACHE_GB
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._tokenizer = self._pipeline.get_tokenizer()
        self._arrivals: queue.Queue[Job] = queue.Queue()

    def generate_forever(self) -> None:
        running, ids = [], itertools.count()
        while True:
            while not running or not self._arrivals.empty():
                job, config = self._arrivals.get(), self._pipeline.get_config()
                config.max_new_tokens, config.do_sample = job.max_tokens, False
                running.append((job, self._pipeline.add_request(next(ids), job.prompt, config)))
            self._pipeline.step()
            running = [(job, handle) for job, handle in running if _publish(job, handle)]

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        text = self._tokenizer.apply_chat_template(body["messages"], True)
        prompt = self._tokenizer.encode(text, add_special_tokens=False).input_ids
        tokens: asyncio.Queue[list[int] | None] = asyncio.Queue()
        emit = partial(asyncio.get_running_loop().call_soon_threadsafe, tokens.put_nowait)
        self._arrivals.put(job := Job(prompt, body["max_tokens"], emit))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(**event: object) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        try:
            await response.prepare(request)
            usage = {"prompt_tokens": prompt.shape[1], "completion_tokens": 0}
            while (ids := await tokens.get()) is not None:
                usage["completion_tokens"] += len(ids)
                await send(choices=[{"delta": {"content": self._tokenizer.decode(ids)}}])
            await send(choices=[{"delta": {}, "finish_reason": "stop"}], usage=usage)
        finally:
            job.abandoned = True
        return response

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "openvino"}]})


def _publish(job: Job, handle: GenerationHandle) -> bool:
    """Hands on a request's new tokens, and tells whether it goes on."""
    while handle.can_read():
        for output in handle.read().values():
            if output.generated_ids:
                job.emit(output.generated_ids)
    if job.abandoned:
        handle.cancel()
    going_on = handle.get_status() == genai.GenerationStatus.RUNNING
    if not going_on:
        job.emit(None)
    return going_on


def main(folder: str, port: str) -> None:
    server, app = OpenVinoServer(folder), web.Application()
    app.router.add_post("/v1/chat/completions", server.chat)
    app.router.add_get("/v1/models", server.models)
    threading.Thread(target=server.generate_forever, daemon=True).start()
    web.run_app(app, host="127.0.0.1", port=int(port), print=None, handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
