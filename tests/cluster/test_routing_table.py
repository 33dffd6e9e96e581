import json
import pickle

import pytest

from firstword.cluster.messages import LoadReport
from firstword.cluster.prefix_hashes import PrefixHasher
from firstword.cluster.routing_table import RoutingTable
from firstword.cluster.tickets import EarliestTicket, RoundTicket
from firstword.serving.scheduling.cost import CostModel
from firstword.serving.text.chat import Conversation
from tests.server.watching import prose, turn
from tests.server.wire import CHAT, MESSAGES, RESPONSES, TEXT

AGENT = prose(1000, "agent")


def report(backlog_s=0.0, number=0, token_s=0.001, cache_tokens=100_000):
    cost = CostModel(weights_s=0.01, token_s=token_s, pair_s=0, key_s=0, output_s=0)
    return LoadReport(number=number, backlog_s=backlog_s, cost=cost, cache_tokens=cache_tokens)


class Fleet:
    """Replicas "a" and "b", which take whatever they are sent."""

    def __init__(self, pinned=(), **standing):
        self.table, self.hasher = RoutingTable(), PrefixHasher(pinned)
        self.reports = {name: report(**standing).as_json() for name in "ab"}

    def stand(self, name, **standing):
        self.reports[name] = report(number=self.reports[name]["number"] + 1, **standing).as_json()

    def ticket(self, messages=None, path=CHAT, tenant="", **fields):
        body = json.dumps({"messages": messages, **fields}).encode()
        return EarliestTicket(self.table, self.hasher.of_request(path, body, tenant))

    def send(self, *asked, taken=True, **fields):
        ticket = self.ticket(*asked, **fields)
        name = ticket.choose(self.reports)
        ticket.settle(taken=taken)
        return name


def test_new_prompts_take_turns_though_like_replicas_measure_themselves_apart():
    fleet = Fleet()
    fleet.stand("b", token_s=0.0013)
    assert "".join(fleet.send(turn(prose(3000, seed))) for seed in range(6)) == "ababab"


def test_a_replica_that_says_it_is_slow_is_believed_once_it_has_worked():
    fleet = Fleet()
    fleet.stand("b", token_s=0.005)
    assert "".join(fleet.send(turn(prose(3000, seed))) for seed in range(5)) == "abaaa"


def test_a_turn_follows_its_history_past_an_idle_replica():
    fleet, first = Fleet(), turn("Tell me a story.")
    assert fleet.send(first) == "a"
    fleet.stand("a", backlog_s=0.5)
    story = {"role": "assistant", "content": prose(300, "story")}
    assert fleet.send([*first, story, *turn("Go on.")]) == "a"
    assert fleet.send([*turn("Tell me a joke."), story, *turn("Go on.")]) == "b"


def test_a_hot_prefix_spreads_only_when_its_replica_is_busy():
    fleet = Fleet()
    assert [fleet.send(turn(f"Question {n}", AGENT)) for n in range(3)] == ["a"] * 3
    fleet.stand("a", backlog_s=10)
    assert fleet.send(turn("Question 3", AGENT)) == "b"
    fleet.stand("a", backlog_s=0.1)
    assert fleet.send(turn("Question 4", AGENT)) == "b"


def test_a_burst_is_counted_before_any_replica_has_reported_it():
    def burst(questions):
        fleet = Fleet()
        return "".join(fleet.ticket(messages).choose(fleet.reports) for messages in questions)

    assert burst([turn(prose(words, words)) for words in (900, 100, 101, 102)]) == "abbb"
    assert burst([turn(f"Question {n}", AGENT) for n in range(4)]) == "aaaa"


def test_a_draft_follows_its_key_while_it_has_too_few_words_to_follow():
    fleet = Fleet()
    drafts = ["I", "I would", "Could you"]
    assert [fleet.send(turn(text), prompt_cache_key="call") for text in drafts] == ["a"] * 3


@pytest.mark.parametrize("other", [{"tenant": "bob"}, {"cache_salt": "pepper"}])
def test_another_partition_has_nothing_to_follow(other):
    fleet = Fleet()
    assert fleet.send(turn("Hello", AGENT)) == "a"
    assert fleet.send(turn("Hello", AGENT), **other) == "b"


def test_a_pinned_prompt_is_everywhere_for_everybody():
    fleet = Fleet(pinned=[Conversation(turn("", AGENT)[:1])])
    assert [fleet.send(turn(f"Question {n}", AGENT), tenant="ann") for n in (1, 2)] == ["a", "b"]


def test_dialects_share_a_prefix_and_a_billing_line_does_not_break_it():
    fleet = Fleet()
    assert fleet.send(turn("Hello", AGENT)) == "a"
    assert fleet.send(path=RESPONSES, instructions=AGENT, input="Hi") == "a"
    billed = f"x-anthropic-billing-header: 7\n{AGENT}"
    assert fleet.send(turn("Hey"), path=MESSAGES, system=billed) == "a"


@pytest.mark.parametrize("prompt", [AGENT, list(range(500))])
def test_a_raw_prompt_follows_its_start(prompt):
    fleet = Fleet()
    assert [fleet.send(path=TEXT, prompt=p) for p in (prompt[:400], [prompt])] == ["a", "a"]


def test_what_was_refused_or_evicted_is_not_followed():
    fleet = Fleet(cache_tokens=2000)
    assert fleet.send(turn("Hello", AGENT), taken=False) == "a"
    assert fleet.send(turn("Hello", AGENT)) == "b"
    fleet.stand("a", backlog_s=99, cache_tokens=2000)
    assert fleet.send(turn(prose(1500, "flood"))) == "b"
    fleet.stand("a", cache_tokens=2000)
    assert fleet.send(turn("Hello", AGENT)) == "a"


def test_a_late_report_does_not_replace_a_newer_one():
    fleet = Fleet()
    ticket = fleet.ticket(turn("Hello", AGENT))
    assert ticket.choose(fleet.reports) == "a"
    ticket.settle(taken=True)
    ticket.hear(report(backlog_s=60, number=5))
    fleet.stand("a", backlog_s=0)
    assert fleet.send(turn("Hello", AGENT)) == "b"


def test_a_retry_goes_elsewhere_until_there_is_nowhere_else():
    fleet = Fleet()
    fleet.send(turn("Hello", AGENT))
    ticket = fleet.ticket(turn("Hello", AGENT))
    assert [ticket.choose(fleet.reports) for _ in range(3)] == ["a", "b", "a"]


@pytest.mark.parametrize("prompt", [[-1], [2**40], [], None, {"no": "prompt"}])
def test_a_bad_request_is_routed_for_a_replica_to_refuse(prompt):
    assert Fleet().send(path=TEXT, prompt=prompt) == "a"


def test_no_text_is_kept_and_no_two_gateways_agree_on_a_digest():
    prompt = Conversation(turn("My password is swordfish."))
    outlines = [PrefixHasher().of_prompt(prompt, "swordfish", "swordfish") for _ in range(2)]
    assert b"swordfish" not in pickle.dumps(outlines)
    assert set(outlines[0].digests).isdisjoint(outlines[1].digests)


def test_a_round_visits_every_replica_once():
    ticket, reports = RoundTicket(), {name: {} for name in "abc"}
    assert [ticket.choose(reports) for _ in reports] == ["a", "b", "c"]
    assert not ticket.unvisited
