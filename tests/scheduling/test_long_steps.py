from dataclasses import astuple
from types import SimpleNamespace

import pytest

from firstword.serving.scheduling.long_steps import CAUTION_S, MOST_PAUSED
from firstword.serving.scheduling.request import Purpose, Targets
from tests.scheduling.test_scheduler import fresh
from tests.scheduling.world import World, true_reply

UNHURRIED = Targets(ttft_s=1000)


def runs(step):
    return [(segment.task_id, len(segment.tokens)) for segment in step.segments]


def with_a_paused_document(length=500, layers=4, **options):
    world = World(pauses=True, **options)
    document = world.add(fresh(length, 1))
    assert world.step(pause_after=layers).pausable
    return world, document


@pytest.mark.parametrize(
    ("length", "counts"), [(200, [200]), (512, [512]), (530, [265, 265]), (1100, [367, 367, 366])]
)
def test_a_prompt_alone_is_read_in_even_long_steps(length, counts):
    world = World(pauses=True)
    world.add(fresh(length, 1))
    steps = list(iter(world.step, None))
    assert [len(step.segments[0].tokens) for step in steps] == counts
    assert all(step.pausable for step in steps)


@pytest.mark.parametrize(
    ("world", "request_"),
    [
        ({"pauses": False}, {}),
        ({"policy": "fcfs"}, {}),
        ({"policy": "hrrn"}, {}),
        ({"step_s": 1.0}, {}),
        ({}, {"purpose": Purpose.READ_AHEAD, "max_tokens": 0}),
        ({}, {"purpose": Purpose.SCORE}),
        ({}, {"constraint": SimpleNamespace(ready=False)}),
    ],
)
def test_other_steps_stay_as_they_are(world, request_):
    pausing, plain = World(**{"pauses": True} | world), World(**world | {"pauses": False})
    for each in (pausing, plain):
        each.add(fresh(300, 1), **request_)
    assert list(iter(pausing.step, None)) == list(iter(plain.step, None))


def test_steps_are_short_while_somebody_decodes_restores_or_is_of_another_tenant():
    world = World(pauses=True)
    stream = world.add(fresh(10, 1), 3)
    world.step()
    world.add(fresh(2000, 2))
    while not stream.ended:
        assert not world.step().pausable
    other = world.add(fresh(3000, 3))
    other.restoring = True
    assert not world.step().pausable
    other.restoring = False
    assert world.step().pausable
    world.add(fresh(3000, 4), tenant="another")
    assert not world.step().pausable


def test_a_question_overtakes_a_paused_document_and_no_layer_is_computed_twice():
    world, document = with_a_paused_document()
    question = world.add(fresh(20, 2), 3)
    first, second = world.step(), world.step()
    assert question.generated == 2
    assert first.segments[1].resumes and second.segments[1].resumes
    assert world.ttft_s(question) < 0.05
    world.run()
    assert world.tokens_computed == pytest.approx(500 + 20 + 2)
    assert document.tokens[500:] == true_reply(document.request.prompt, 1)
    assert document.cached_tokens == 0


def test_paused_work_counts_for_its_share_of_the_layers():
    world, document = with_a_paused_document(1000)
    cost = world.true_cost
    done_s = 0.4 * cost.prefill_s(0, 500)
    assert document.prefill_s == world.now_s == pytest.approx(done_s, rel=0.01)
    assert document.prefill_left_s == pytest.approx(cost.prefill_s(0, 1000) - done_s)
    assert runs(world.step(pause_after=4)) == [(document.id, 500)]

    world.add(fresh(1, 2), 9)
    world.step()
    began_s = world.now_s
    assert runs(world.step())[1][1] > 100  # Each has a fifth of its layers left.
    assert world.now_s - began_s < 0.045
    world.run()
    assert astuple(world.scheduler.cost)[:-1] == pytest.approx(astuple(cost)[:-1])


def test_the_oldests_turn_is_short_and_comes_in_time():
    world = World(pauses=True, slowness=10, max_wait_s=1e9)
    world.checks_pages = False
    oldest = world.add(fresh(3000, 1), targets=UNHURRIED)
    leader = world.add(fresh(2000, 2))
    served_s = 0.0
    while not leader.ended:
        step = world.step()
        if step.segments[0].task_id == oldest.id:
            assert not step.pausable
            served_s = world.now_s
        assert world.now_s - served_s < 1.2 + 0.25  # And an ordinary step.
    assert served_s


def test_a_client_that_cancels_at_every_keystroke_still_advances():
    world = World(pauses=True)
    for _ in range(12):
        task = world.add(fresh(500, 1))
        world.step(pause_after=1)
        world.scheduler.remove(task)
    assert task.first_token_s
    world.now_s += CAUTION_S
    world.add(fresh(500, 2))
    assert world.step().pausable


def test_only_a_few_tasks_are_paused_at_once():
    world, tasks = World(pauses=True), []
    for seed in range(MOST_PAUSED + 3):
        tasks.append(world.add(fresh(500, seed), priority=-seed))
        world.step(pause_after=1)
    assert sum(bool(task.paused) for task in tasks) == MOST_PAUSED


def test_a_request_waits_for_a_paused_prefix_even_if_it_ranks_higher():
    world, document = with_a_paused_document(1000)
    sharer = world.add([*fresh(1000, 1)[:400], 5000], priority=-1)
    assert runs(world.step()) == [(document.id, 500)]
    world.run()
    assert (sharer.cached_tokens, world.tokens_computed) == (400, pytest.approx(1001))


@pytest.mark.parametrize(("shared", "partition"), [(20, ""), (400, "another")])
def test_a_short_or_hidden_prefix_delays_nobody_and_undoes_no_paused_work(shared, partition):
    world, _ = with_a_paused_document()
    other = world.add([*fresh(500, 1)[:shared], 5000], priority=-1, partition=partition)
    assert runs(world.step())[0] == (other.id, shared + 1)
    world.run()
    assert world.tokens_computed == pytest.approx(500 + shared + 1)


def test_a_preempted_task_loses_its_paused_work_and_a_long_step_preempts_nobody():
    world = World(pages=40, pauses=True)
    world.add(fresh(600, 0), priority=2)
    document = world.add(fresh(500, 1), priority=1)
    world.step(pause_after=4)
    urgent = world.add(fresh(400, 2))
    assert not world.step().pausable
    assert document.paused
    while not urgent.ended:
        world.step()
    assert world.scheduler.preemptions and not document.paused
    world.run()
    assert document.tokens[500:] == true_reply(document.request.prompt, 1)
