"""Whatever the engine is stuck in, the server goes on serving."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Mount
from starlette.testclient import TestClient

from firstword.serving.assembly import build_runtime
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.server.access import Access
from firstword.serving.server.app import create_app
from firstword.serving.server.service import Service
from firstword.serving.text import cancellation
from firstword.serving.text.constraints import GrammarCompiler, GrammarMatcher
from firstword.settings import Settings
from tests.server.watching import cached, prose, turn

PATIENCE_S = 120  # Only a test that fails waits for it.
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture
def serve(small_model, tmp_path):
    """Gives functions that start a GET or a chat request, and return a future."""

    @contextmanager
    def start():
        settings = Settings(model=small_model, cache_dir=tmp_path, max_wait_s=1e9)
        with ThreadPoolExecutor() as callers, closing(build_runtime(settings)) as runtime:
            app = create_app(Service(runtime, None, hint_across_callers=True), Access(), [])
            with TestClient(Starlette(routes=[Mount("", app)]), "http://localhost") as client:

                def ask(text, **options):
                    body = {"messages": turn(text), "max_tokens": 4, "temperature": 0, **options}
                    return callers.submit(client.post, "/v1/chat/completions", json=body)

                yield lambda path: callers.submit(client.get, path), ask

    return start


@contextmanager
def blocked(kind, method):
    """Gives an event that is set once somebody is stuck in the method."""
    entered, released, real = threading.Event(), threading.Event(), getattr(kind, method)

    def stuck(*arguments):
        entered.set()
        released.wait()
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, method, stuck)
        try:
            yield entered
        finally:
            released.set()


def served(future):
    response = future.result(PATIENCE_S)
    assert response.status_code == 200
    return response


def test_others_are_answered_during_a_disk_restore(serve):
    document = prose(100, seed=1)
    with serve() as (_, ask):
        expected = served(ask(document)).json()
    with serve() as (get, ask):
        with blocked(CpuBackend, "import_page") as entered:
            restoring = ask(document)
            assert entered.wait(PATIENCE_S)
            served(get("/health"))
            served(ask("Hello"))  # The start of its prompt is on disk too.
            assert not restoring.done()
        reply = served(restoring).json()
    assert cached(reply) > 100 and reply["choices"] == expected["choices"]


@pytest.mark.parametrize("slow", [(GrammarCompiler, "compile"), (GrammarMatcher, "advance")])
def test_others_are_answered_during_a_slow_grammar(serve, slow):
    with serve() as (get, ask):
        with blocked(*slow) as entered:
            constrained = ask("Give JSON.", **JSON)
            assert entered.wait(PATIENCE_S)
            served(get("/health"))
            served(ask("Hello"))
            assert not constrained.done()
        assert served(constrained).json()["choices"][0]["message"]["content"].startswith("{")


def test_the_event_loop_is_free_during_a_step(serve):
    with serve() as (get, ask):
        with blocked(CpuBackend, "run") as entered:
            first = ask("Hello")
            assert entered.wait(PATIENCE_S)
            second = ask("Hello again")
            assert ask("Hello", logit_bias={"999999": 1}).result(PATIENCE_S).status_code == 400
            served(get("/health"))
            served(get("/metrics"))
        served(first), served(second)


def test_work_on_a_body_stops_when_its_client_has_gone(small_model):
    started, stopped = threading.Event(), threading.Event()

    def endless():
        started.set()
        with suppress(cancellation.Cancelled):
            while True:
                cancellation.check()
        stopped.set()

    async def hang_up():
        await asyncio.to_thread(started.wait, PATIENCE_S)
        return {"type": "http.disconnect"}

    async def abandon_two(service):
        request = Request({"type": "http"}, hang_up)
        works = (service.work(request, 10**6, work) for work in (endless, endless))
        ends = await asyncio.gather(*works, return_exceptions=True)
        assert [type(end) for end in ends] == [ClientDisconnect] * 2
        assert await service.work(Request({"type": "http"}, asyncio.Future), 10**6, int) == 0

    with closing(build_runtime(Settings(model=small_model))) as runtime:
        asyncio.run(abandon_two(Service(runtime, None, hint_across_callers=True)))
    assert stopped.is_set()
