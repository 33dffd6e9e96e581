import json

import pytest
from jsonschema import Draft202012Validator

from benchmarks.tool_calls import CUT_OFF, RIGHT, RIGHT_IN_TEXT, WRONG, judge, load_requests

LIGHT = {"name": "light", "arguments": {"room": {"$has": ["hall"]}, "on": True}}
TIMER = {"name": "timer", "arguments": {"seconds": 90, "label": {"$optional": []}}}
ON = ("light", {"room": "The Hall", "on": True})


def reply(*calls, content=None, finish="stop"):
    made = [{"function": {"name": name, "arguments": json.dumps(each)}} for name, each in calls]
    return {"message": {"content": content, "tool_calls": made}, "finish_reason": finish}


@pytest.mark.parametrize(
    ("choice", "right", "outcome"),
    [
        (reply(("timer", {"seconds": 90.0}), ON), [LIGHT, TIMER], RIGHT),
        (reply(ON), [LIGHT, TIMER], WRONG),
        (reply(ON, ON), [LIGHT], WRONG),
        (reply(("light", {"room": "hall", "on": 1})), [LIGHT], WRONG),
        (reply(("timer", {"seconds": "90"})), [TIMER], WRONG),
        (reply(("timer", {"seconds": 90, "loud": True})), [TIMER], WRONG),
        (reply(content="Hello."), [], RIGHT),
        (reply(content="Hel", finish="length"), [], CUT_OFF),
        (reply(content="<tool_call>{"), [], WRONG),
        (
            reply(
                content='<tool_call>\n{"name": "timer", "arguments": {"seconds": 90}}</tool_call>'
            ),
            [TIMER],
            RIGHT_IN_TEXT,
        ),
    ],
)
def test_a_reply_is_right_with_just_the_right_calls(choice, right, outcome):
    assert judge(choice, right) == outcome


def test_every_right_call_fits_a_tool_that_its_request_offers():
    for request in load_requests():
        schemas = {t["function"]["name"]: t["function"]["parameters"] for t in request["tools"]}
        for call in request["calls"]:
            given = {k: v for k, v in call["arguments"].items() if "$optional" not in str(v)}
            given = {k: "" if "$has" in str(v) else v for k, v in given.items()}
            assert call["arguments"].keys() <= schemas[call["name"]]["properties"].keys()
            Draft202012Validator(schemas[call["name"]]).validate(given)
