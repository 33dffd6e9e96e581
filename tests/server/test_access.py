from contextlib import ExitStack

import anthropic
import openai
import pytest

from firstword.errors import FirstwordError
from firstword.serving.server.access import Access
from tests.server.watching import cached, prose, wait_until
from tests.server.wire import CHAT, ask, body_for, call, connect, document, receive, send, user

APP = "https://app.example.com"
ANN, BOB = {"authorization": "Bearer ann"}, {"x-api-key": "bob"}
CONNECTIONS = 8


@pytest.fixture(scope="module")
def guarded(start_server):
    keys = ("--api-key", "ann", "--api-key", "bob")
    sources = ("--allow-host", "LLM.example.com", "--allow-origin", f"{APP}/")
    with start_server(*keys, *sources, "--max-connections", CONNECTIONS) as running:
        yield running


def test_every_route_but_health_and_the_pages_needs_a_key(guarded):
    described = document(guarded, **ANN)
    assert described["security"]
    for path in (*described["paths"], "/openapi.json", "/nowhere"):
        for headers in ({}, {"authorization": "Bearer an"}, {"x-api-key": "änn"}):
            status = call(guarded, path, headers=headers).status
            assert status == (200 if path == "/health" else 401)
    assert 401 not in (call(guarded, "/").status, call(guarded, "/assets/any.js").status)


def test_each_client_sends_its_key_and_understands_a_refusal(guarded):
    asked = {"model": "", "messages": user("Hello!"), "max_tokens": 1}
    with guarded.openai("bob") as right, guarded.openai("eve") as wrong:
        assert right.chat.completions.create(**asked).choices
        with pytest.raises(openai.AuthenticationError, match="key is wrong"):
            wrong.chat.completions.create(**asked)
    with guarded.anthropic("ann") as right, guarded.anthropic("eve") as wrong:
        assert right.messages.create(**asked).usage.output_tokens
        with pytest.raises(anthropic.AuthenticationError, match="key is wrong"):
            wrong.messages.create(**asked)


def test_one_key_gets_neither_hits_nor_hints_from_another(guarded):
    def reply(key, clock):
        text = f"It is {clock}. {prose(30, 'secret')}"
        return ask(guarded, CHAT, body_for(CHAT, text, cache_salt="the same"), key)

    reply(ANN, "09:41")
    others, own = reply(BOB, "09:42"), reply(ANN, "09:43")
    assert cached(others) == 0 and not others["timings"]["cache_miss"]
    assert cached(own) > 0 and own["timings"]["cache_miss"]


def test_keys_may_come_from_the_environment_and_are_never_printed(start_server):
    with start_server("--host", "0.0.0.0", env={"FIRSTWORD_API_KEY": "s3cret bob"}) as server:
        assert call(server, "/v1/models").status == 401
        assert call(server, "/v1/models", headers=BOB | {"host": "any.example.com"}).status == 200
        assert "s3cret" not in server.output and "Warning" not in server.output


def test_beyond_loopback_no_key_is_warned_of(start_server, server):
    with start_server("--host", "0.0.0.0") as exposed:
        assert "no --api-key" in exposed.output
    assert "no --api-key" not in server.output


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "[::1]:8000", "app.localhost"])
def test_loopback_answers_to_its_own_names_and_pages(server, host):
    answer = call(server, "/v1/models", headers={"host": host, "origin": f"http://{host}"})
    assert answer.status == 200 and "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "llm.example.com:8000"}, "--allow-host llm.example.com"),
        ({"host": "localhost.example.com"}, "--allow-host"),
        ({"host": "[::1"}, "--allow-host"),
        ({"origin": APP}, f"--allow-origin {APP}"),
        ({"origin": "http://localhost:1"}, "--allow-origin"),
        ({"origin": "null"}, "--allow-origin"),
    ],
)
def test_a_foreign_host_or_origin_is_refused_with_the_flag_that_allows_it(server, headers, flag):
    answer = call(server, CHAT, body_for(CHAT), headers)
    assert answer.status == 403 and flag in answer.error["message"]


def test_an_allowed_proxy_may_keep_the_host_or_replace_it(guarded):
    for headers in ({"host": "llm.example.com"}, {"origin": "https://llm.example.com"}):
        assert call(guarded, "/v1/models", headers=ANN | headers).status == 200
    assert call(guarded, "/v1/models", headers=ANN | {"host": "example.com"}).status == 403


def test_only_an_allowed_origin_gets_cors_and_its_preflight_needs_no_key(guarded):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    preflight = call(guarded, CHAT, headers=asking | {"origin": APP}, method="OPTIONS")
    keyless = call(guarded, CHAT, body_for(CHAT), {"origin": APP})
    assert (preflight.status, keyless.status) == (200, 401)
    assert {a.headers["access-control-allow-origin"] for a in (preflight, keyless)} == {APP}
    other = asking | {"origin": "https://example.com"}
    assert call(guarded, CHAT, headers=other, method="OPTIONS").status == 403


def test_a_connection_past_the_limit_is_refused_and_the_others_go_on(guarded):
    with ExitStack() as opened:
        held = [opened.enter_context(connect(guarded)) for _ in range(CONNECTIONS)]
        for connection in held:
            send(connection, "/health")
            receive(connection)
        surplus = call(guarded, "/health")
        assert surplus.status == 429 and "limit of 8 connections" in surplus.error["message"]
        send(held[0], "/health")
        assert receive(held[0]).status == 200
    wait_until(lambda: call(guarded, "/health").status == 200)


@pytest.mark.parametrize(
    ("keys", "hosts", "origins", "flag"),
    [
        ([""], [], [], "--api-key"),
        ([], ["*.example.com"], [], "--allow-host"),
        ([], [], ["example.com"], "--allow-origin"),
        ([], [], [f"{APP}/page"], "--allow-origin"),
    ],
)
def test_a_flag_that_could_never_match_is_refused(keys, hosts, origins, flag):
    with pytest.raises(FirstwordError, match=flag):
        Access.of(keys, hosts, origins, loopback=True)
