import socket

import pytest

from firstword.bench import Endpoint, Load, Traffic, bench
from firstword.errors import FirstwordError
from tests.bench.scripted import HANG_UP, Status, answer, event, refusal


def once(endpoint, requests=1):
    load = Load(requests=requests, warmup=0)
    return bench(endpoint, traffic=Traffic(prompt_tokens=50), load=load).runs[0]


@pytest.mark.parametrize(
    ("root", "typed"),
    [("/v1", path) for path in ("", "/", "/v1/", "/v1/chat/completions", "/v1/models")]
    + [("/api", "/api"), ("/openai/v1", "/openai")],
)
def test_an_address_works_however_much_of_the_path_is_given(serve, root, typed):
    server = serve(root=root, models=["text-embedding", "tiny"])
    run = once(server.url.removeprefix("http://") + typed)
    assert (run.summary.errors, run.start.model) == (0, "tiny")
    assert server.requests[-1].path == f"{root}/chat/completions"


def test_a_server_that_speaks_only_anthropic_is_found_and_given_its_headers(serve, monkeypatch):
    def script(request):
        if request.path != "/v1/messages":
            return [Status(404, "Not Found")]
        first = event({"type": "content_block_delta", "delta": {"text": "Hi"}})
        return [first, event({"type": "message_stop"})]

    monkeypatch.setenv("MY_KEY", "sk-right\n")
    run = once(Endpoint((server := serve(script)).url, key_env="MY_KEY"))
    assert (run.summary.errors, run.start.api) == (0, "messages")
    assert server.requests[-1].headers["x-api-key"] == "sk-right"
    assert "gave no token counts" in run.start.notes[0]


def test_fields_that_a_strict_provider_refuses_are_given_up_and_that_is_said(serve):
    def script(request):
        for name in ("ignore_eos", "min_tokens", "max_tokens"):
            if name in request.body:
                return refusal(400, f"Unsupported parameter: '{name}' with this model.")
        return answer(request)

    run = once((server := serve(script)).url)
    assert run.summary.errors == 0
    assert {"max_completion_tokens", "stream_options"} <= server.requests[-1].body.keys()
    assert "does not let output lengths be forced" in run.start.notes[0]


def test_a_server_that_closes_each_connection_unannounced_loses_no_request(serve):
    server = serve(closes_after_s=0.005)
    assert once(server.url, requests=5).summary.errors == 0


def test_connections_are_otherwise_used_again(serve):
    once((server := serve()).url, requests=5)
    assert server.connections == 1


def test_a_providers_key_is_not_sent_to_another_host(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-only")
    once((server := serve()).url)
    assert not any("authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    ("steps", "settings", "cause"),
    [
        (refusal(401, "Who?"), {}, "needs a key"),
        (refusal(401, "Bad key"), {"key_env": "MY_KEY"}, "refused the key"),
        (refusal(404, "No such model"), {"model": "huge"}, 'model "huge". It has tiny'),
        (refusal(400, "Invalid model"), {"model": "huge"}, 'model "huge"'),
        ([Status(404, "Not Found")], {}, "Found no API"),
        ([Status(200, "<html>", "text/html")], {}, "not a stream"),
        ([HANG_UP], {}, "did not answer"),
        ([], {"key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
    ],
)
def test_what_cannot_work_fails_at_once_and_says_which(serve, monkeypatch, steps, settings, cause):
    monkeypatch.setenv("MY_KEY", "sk-wrong")
    with pytest.raises(FirstwordError, match=cause):
        once(Endpoint(serve(lambda _: steps).url, **settings))


def test_a_dead_endpoint_says_so():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(FirstwordError, match=r"Cannot reach .*refused"):
            once(f"127.0.0.1:{held.getsockname()[1]}")
