import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from firstword.serving.server import limits
from tests.server.watching import metric, wait_until
from tests.server.wire import (
    CHAT,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    TEXT,
    ask,
    body_for,
    call,
    check,
    connect,
    document,
    receive,
    send,
    user,
)

TOOL = {"type": "function", "function": {"name": "f"}}
NAMED = {"type": "function", "function": {"name": "g"}}
BASH = {"type": "bash_20250124", "name": "bash"}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
BAD_BODIES = [
    (b"", "not JSON"),
    (b'{"messages": [', "not JSON"),
    (b'{"temperature": NaN}', "not JSON"),
    (b'{"model": "\xff"}', "not JSON"),
    (b"[]", "should be an object"),
    (b"{}", "is required"),
    (b'{"model": "\\ud800"}', "lone surrogate"),
    (b"[" * 100_000, "limit of 200 levels"),
]
BAD_ANYWHERE = [
    ({"temperature": "hot"}, "temperature: should be a valid number"),
    ({"top_p": 1.5}, "top_p: should be less than or equal to 1"),
    ({"priority": 10**400}, "priority"),
    ({"logit_bias": {"fox": 1}}, "logit_bias.fox"),
    ({"logit_bias": {"49152": 1}}, "the token 49152"),
    ({"stop_token_ids": [-1]}, "the token -1"),
    ({"cache_salt": "s" * 1025}, "limit of 1,024 characters"),
]
BAD_IN_ONE = [
    (CHAT, {"messages": []}, "messages: must not be empty"),
    (CHAT, {"messages": user(5)}, "messages.0.content"),
    (CHAT, {"messages": [{"content": "?"}]}, "messages.0.role: is required"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "'image_url' is not supp"),
    (CHAT, {"max_tokens": -2}, "max_tokens"),
    (CHAT, {"functions": [{"name": "f"}]}, "not supported. Use tools"),
    (CHAT, {"guided_regex": "a+"}, "not supported. Use response_format"),
    (CHAT, {"modalities": ["audio"]}, "'audio' is not supported"),
    (CHAT, {"response_format": {"type": "yaml"}}, "'yaml' is not supported"),
    (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools.0.custom.name: is required"),
    (CHAT, {"tools": [TOOL, TOOL]}, "Two tools have the name f"),
    (CHAT, {"tools": [TOOL], "tool_choice": NAMED}, "names g, which is not among"),
    (CHAT, {"tool_choice": "required"}, "there is no tool"),
    (CHAT, {"messages": user("?") * 10_001}, "messages: past the limit of 10,000"),
    (CHAT, {"tools": [TOOL] * 1025}, "tools: past the limit of 1,024"),
    (CHAT, {"stop": ["."] * 257}, "stop: past the limit of 256"),
    (CHAT, {"stop": "." * 1025}, "stop: past the limit of 1,024"),
    (CHAT, {"n": 129}, "n: should be less than or equal to 128"),
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": [1, 2**70]}, f"the token {2**70}"),
    (TEXT, {"prompt": ["a", [49152]]}, "the token 49152"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "limit of 1,024"),
    (TEXT, {"prompt": ["a"] * 1025}, "limit of 1,024 prompts"),
    (TEXT, {"prompt": [[1]] * 1025}, "past the limit of 1,024 prompts"),
    (TEXT, {"best_of": 2}, "not supported"),
    (RESPONSES, {"input": user([{"type": "input_image"}])}, "'input_image' is not supported"),
    (MESSAGES, {"messages": user([{"type": "image", "source": {}}])}, "'image' is not supported"),
    (MESSAGES, {"tools": [BASH], "tool_choice": {"type": "any"}}, "asks for bash_20250124"),
    (MESSAGES, {"tools": [BASH], "tool_choice": {"type": "tool", "name": "bash"}}, "for bash_2025"),
    (MESSAGES, {"messages": user([PDF])}, "'base64' is not supported"),
    ("/tokenize", {"prompt": "and messages"}, "either prompt or messages"),
    ("/detokenize", {"tokens": [49152]}, "the token 49152"),
]


def refusal(server, path, body, status=400):
    """Its message, which must come in the dialect's own shape."""
    answer = call(server, path, body)
    assert answer.status == status, answer.text
    check(server, answer.json, document(server)["paths"][path]["post"]["responses"][str(status)])
    return answer.error["message"]


@pytest.mark.parametrize("path", DIALECTS)
def test_a_bad_body_or_option_is_refused_with_its_cause(server, path):
    for body, cause in BAD_BODIES:
        assert cause in refusal(server, path, body)
    for options, cause in BAD_ANYWHERE:
        assert cause in refusal(server, path, body_for(path, stream=True, **options))


@pytest.mark.parametrize(("path", "options", "cause"), BAD_IN_ONE, ids=[b[2] for b in BAD_IN_ONE])
def test_what_is_wrong_unsupported_or_past_a_limit_is_named(server, path, options, cause):
    assert cause in refusal(server, path, body_for(path, stream=True) | options)


def test_bad_requests_harm_no_other(server):
    body = body_for(CHAT, max_tokens=40, seed=1, ignore_eos=True, logprobs=True)
    alone = ask(server, CHAT, body)["choices"]
    with connect(server) as other, connect(server) as careless:
        send(other, CHAT, body)
        for path, options, _ in BAD_IN_ONE:
            send(careless, path, body_for(path) | options)
            assert receive(careless).status == 400
        assert receive(other).json["choices"] == alone
        send(careless, CHAT, body_for(CHAT))
        assert receive(careless).status == 200
    assert "Traceback" not in server.output


@pytest.mark.parametrize("path", DIALECTS)
def test_a_prompt_past_the_context_gets_both_counts(server, path):
    body = body_for(path, " word" * 9000, stream=True)
    counted = ask(server, "/tokenize", body_for(TEXT if path == TEXT else CHAT, " word" * 9000))
    error = call(server, path, body).error
    assert error["code"] == "context_length_exceeded"
    assert f"{counted['count']} tokens" in error["message"]
    assert str(counted["max_model_len"]) in error["message"]


def test_a_prompt_far_past_the_context_is_not_read_to_its_end(server):
    assert "it has over " in refusal(server, CHAT, body_for(CHAT, " word" * 1_500_000))


def test_each_client_raises_its_own_error(server, client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="", messages=user("?"), n=0)
    assert raised.value.param == "n"
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings is not supported"):
        client.embeddings.create(model="", input="?")
    with server.anthropic() as other, pytest.raises(anthropic.BadRequestError) as raised:
        other.messages.create(model="", messages=[], max_tokens=1)
    assert raised.value.body["type"] == "error"


def test_nesting_up_to_the_limit_passes(server):
    def nested(levels):
        inner = json.loads("[" * (levels - 2) + "1" + "]" * (levels - 2))
        return call(server, CHAT, body_for(CHAT, chat_template_kwargs={"deep": inner})).status

    assert (nested(limits.JSON_LEVELS), nested(limits.JSON_LEVELS + 1)) == (200, 400)


def test_a_body_past_the_limit_is_refused_by_its_length_or_as_it_comes(server):
    promised = call(server, CHAT, b"", {"content-length": str(limits.BODY_BYTES + 1)})
    assert promised.status == 413
    chunks = iter([b" " * limits.BODY_BYTES, b"{}"])
    assert "limit of 8,388,608 bytes" in refusal(server, MESSAGES, chunks, 413)


def test_a_body_as_other_programs_send_it_is_read(server):
    body = json.dumps(body_for(CHAT), indent=2).replace("\n", "\r\n")
    assert call(server, CHAT, body.encode("utf-8-sig")).status == 200
    as_java = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert call(server, CHAT, body.encode(), as_java).status == 200


def test_a_huge_text_being_tokenized_stalls_nobody(server):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(call, server, "/tokenize", {"prompt": "one word, " * 70_000})
        served_meanwhile = 0
        while not huge.done():
            served_meanwhile += call(server, "/tokenize", {"prompt": "Hi"}).status == 200
    assert huge.result().json["count"] > 200_000
    assert served_meanwhile > 30


def test_clients_that_neither_read_nor_finish_sending_stall_nobody(server):
    bulky = body_for(RESPONSES, max_tokens=8, stream=True, metadata={"echoed": "x" * 7_000_000})
    before = metric(server, "request_success_total")
    with connect(server) as deaf, connect(server) as mute:
        send(mute, CHAT, b"{", {"content-length": "100"})
        send(deaf, RESPONSES, bulky)  # Its first events are more than the sockets hold.
        wait_until(lambda: metric(server, "request_success_total") > before)
        assert ask(server, CHAT, body_for(CHAT))["usage"]["completion_tokens"] == 1
        assert receive(deaf).events[-1]["response"]["usage"]["output_tokens"]
    assert "Traceback" not in server.output
