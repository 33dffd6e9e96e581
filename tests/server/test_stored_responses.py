import openai
import pytest

from tests.server.watching import prose
from tests.server.wire import RESPONSES, ask, body_for, call, user

SHORT = {"model": "", "max_output_tokens": 4, "temperature": 0}


def count(client, **asked):
    return client.responses.input_tokens.count(**asked).input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_continuation_is_the_whole_conversation_and_finds_it_cached(client, stream):
    question = prose(40, f"continued {stream}")
    first = client.responses.create(**SHORT, input=question, stream=stream)
    if stream:
        first = next(event.response for event in first if event.type == "response.incomplete")
    second = client.responses.create(**SHORT, input="Go on.", previous_response_id=first.id)
    assert second.previous_response_id == first.id
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    whole = [*user(question), {"role": "assistant", "content": first.output_text}, *user("Go on.")]
    again = client.responses.create(**SHORT, input=whole)
    assert (again.output_text, again.usage.input_tokens) == (
        second.output_text,
        count(client, input="Go on.", previous_response_id=first.id),
    )
    assert again.usage.input_tokens_details.cached_tokens == second.usage.input_tokens - 1


def test_instructions_are_not_carried_over(client):
    first = client.responses.create(**SHORT, input="Hi", instructions=prose(50, "orders"))
    whole = [*user("Hi"), *first.output, *user("More")]
    assert count(client, input="More", previous_response_id=first.id) == count(client, input=whole)


@pytest.mark.parametrize("typed", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_its_item(client, typed):
    (said,) = client.responses.create(**SHORT, input="Hi").output
    by_id, whole = (
        [*user("Hi"), item, *user("Thanks")] for item in ({"id": said.id} | typed, said)
    )
    assert count(client, input=by_id) == count(client, input=whole)


def test_a_response_is_fetched_listed_and_deleted(client):
    first = client.responses.create(**SHORT, input="One")
    second = client.responses.create(**SHORT, input="Two", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for gone in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)
    texts = ["One", first.output_text, "Two"]
    for order, expected in (("asc", texts), ("desc", texts[::-1])):
        pages = client.responses.input_items.list(second.id, limit=2, order=order)
        assert [item.content[0].text for item in pages] == expected


def test_what_was_not_stored_gets_the_errors_that_clients_know(server, client):
    reply = client.responses.create(**SHORT, input="Hi", store=False)
    answer = call(
        server, RESPONSES, body_for(RESPONSES, previous_response_id=reply.id, stream=True)
    )
    assert (answer.status, answer.error["code"], answer.error["param"]) == (
        400,
        "previous_response_not_found",
        "previous_response_id",
    )
    answer = call(server, RESPONSES, body_for(RESPONSES, [{"id": reply.output[0].id}]))
    assert (answer.status, answer.error["param"]) == (404, "input")
    assert call(server, f"{RESPONSES}/{reply.id}").status == 404


def test_references_cannot_multiply_a_body_past_its_limit(server):
    ask(server, RESPONSES, body_for(RESPONSES, [user("Hi")[0] | {"id": "a", "pad": "." * 10**6}]))
    answer = call(server, RESPONSES, body_for(RESPONSES, [{"id": "a"}] * 10_000))
    assert (answer.status, "8,388,608" in answer.error["message"]) == (413, True)


def test_a_prompt_that_is_only_read_ahead_can_be_continued(server):
    question = prose(40, "ahead")
    ahead = ask(server, RESPONSES, {"input": question, "generate": False})
    assert (ahead["status"], ahead["output"]) == ("completed", [])
    usage = ask(server, RESPONSES, body_for(RESPONSES, [], previous_response_id=ahead["id"]))[
        "usage"
    ]
    assert usage["input_tokens_details"]["cached_tokens"] == ahead["usage"]["input_tokens"] - 1


def test_truncation_drops_nothing(server):
    assert ask(server, RESPONSES, body_for(RESPONSES, truncation="auto"))["truncation"] == "auto"
    answer = call(server, RESPONSES, body_for(RESPONSES, "word " * 9_000, truncation="auto"))
    assert answer.error["code"] == "context_length_exceeded"
