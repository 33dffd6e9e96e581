"""`wire.ask` holds every request and reply of the other tests to the document."""

import pytest
from jsonschema import Draft202012Validator, ValidationError

from tests.server.wire import CHAT, RESPONSES, ask, body_for, call, check, document, user


def test_every_schema_is_well_formed(server):
    for schema in document(server)["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)


def test_every_route_is_there_and_answers_as_described(server):
    for path, operations in document(server)["paths"].items():
        for method, operation in operations.items():
            stored = ask(server, RESPONSES, body_for(RESPONSES))["id"] if "_id}" in path else ""
            place = path.replace("{response_id}", stored)
            answer = call(server, place, {} if method == "post" else None, method=method.upper())
            described = operation["responses"][str(answer.status)]
            assert answer.headers.get_content_type() in described["content"]
            if path != "/metrics":
                check(server, answer.json, described)
        assert call(server, path, method="PUT").status == 405


@pytest.mark.parametrize(
    ("path", "wrong"),
    [
        (CHAT, {"n": 129}),
        (CHAT, {"messages": None}),
        (CHAT, {"stop": ["."] * 257}),
        (CHAT, {"logit_bias": {"fox": 1}}),
        (RESPONSES, {"input": user([{"type": "input_image"}])}),
    ],
)
def test_it_rules_out_what_the_server_refuses(server, path, wrong):
    body = body_for(path) | wrong
    assert call(server, path, body).status == 400
    with pytest.raises(ValidationError):
        check(server, body, document(server)["paths"][path]["post"]["requestBody"])
