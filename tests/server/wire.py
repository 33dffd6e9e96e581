"""Plain HTTP, for what a client library would hide or refuse to send."""

import json
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection, HTTPMessage
from itertools import groupby

from jsonschema import Draft202012Validator
from websockets.sync.client import connect as connect_socket

CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{route}" for route in ("chat/completions", "completions", "responses", "messages")
)
DIALECTS = (CHAT, TEXT, RESPONSES, MESSAGES)

# Every value is from a short list, so that even a small model's call is short and can be checked.
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]


@dataclass(frozen=True)
class Answer:
    status: int
    headers: HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        lines = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


def user(text):
    return [{"role": "user", "content": text}]


def body_for(path, text="Hello!", max_tokens=1, **options):
    """The same question in any dialect."""
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **options}
    prompt = {"prompt": text} if path == TEXT else {"messages": user(text)}
    return {**prompt, "max_tokens": max_tokens, **options}


def connect(server):
    return closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120))


def send(connection, path, body=None, headers=None, method=None):
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, content, headers or {})


def receive(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read().decode())


def call(server, path, body=None, headers=None, method=None):
    with connect(server) as connection:
        send(connection, path, body, headers, method)
        return receive(connection)


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


def open_socket(server, headers=None, **options):
    url = server.url.replace("http", "ws", 1) + RESPONSES
    return connect_socket(url, additional_headers=headers, proxy=None, max_size=None, **options)


def create(socket, **fields):
    socket.send(json.dumps({"type": "response.create", **fields}))


def until_end(socket):
    """The events up to the next one that ends a response."""
    ends, events = ("error", "response.completed", "response.incomplete", "response.failed"), []
    while not events or events[-1]["type"] not in ends:
        events.append(json.loads(socket.recv(120)))
    return events


def answered(socket, **fields):
    create(socket, **fields)
    last = until_end(socket)[-1]
    assert last["type"] in ("response.completed", "response.incomplete"), last
    return last["response"]


def ask(server, path, body, headers=None):
    """The reply. It and the request must both be as the server's OpenAPI document says."""
    answer = call(server, path, body, headers)
    assert answer.status == 200, answer.text
    operation = document(server, **headers or {})["paths"][path]["post"]
    check(server, body, operation["requestBody"], **headers or {})
    check(server, answer.json, operation["responses"]["200"], **headers or {})
    return answer.json


@cache
def document(server, **headers):
    return call(server, "/openapi.json", headers=headers).json


def check(server, value, described, **headers):
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator(document(server, **headers) | schema).validate(value)
