"""Every request finishes, and none can starve another or get it refused."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstword.errors import Overloaded
from firstword.serving.scheduling.request import Purpose, Targets
from tests.scheduling.test_scheduler import fresh
from tests.scheduling.world import World, true_reply

POLICIES = ["deadline", "fcfs", "hrrn"]
TARGETS = [Targets(), Targets(3600, 3600), Targets(1e-3, 1e-3), Targets(0.8, 0.008)]
SEEDS = st.integers(0, 2**32)


def run_until(world, done, within_s):
    until_s = world.now_s + within_s
    while not done():
        assert world.step(), "there is work, and no step"
        assert world.now_s < until_s, "it takes too long"


def add_anything(world, draw, longest):
    """A request of any shape, whose prompt and reply may fill the whole cache."""
    length = draw.choice([draw.randint(1, 8), draw.randint(1, longest - 1)])
    purpose = draw.choice([Purpose.REPLY] * 5 + [Purpose.READ_AHEAD])
    return world.add_all(
        [draw.choices(range(3), k=length) for _ in range(draw.choice([1, 1, 1, 4]))],
        0 if purpose is Purpose.READ_AHEAD else draw.randint(1, min(20, longest - length)),
        n=draw.choice([1, 1, 1, 5]),
        purpose=purpose,
        targets=draw.choice(TARGETS),
        priority=draw.choice([0, 0, -1, 1]),
        tenant=draw.choice("aab"),
    )


def small_world(draw, policy):
    options = {"max_num_batched_tokens": draw.randint(1, 24), "max_num_seqs": draw.randint(1, 6)}
    options["step_s"] = draw.choice([None, 1e-3])  # The second leaves much to long steps.
    world = World(pages := draw.randint(4, 16), 4, policy, slowness=30, pauses=True, **options)
    world.scheduler._admission.check_wait = lambda *_: None  # Nothing is refused, however late.
    return world, 4 * pages


@settings(max_examples=60)
@given(seed=SEEDS, policy=st.sampled_from(POLICIES))
def test_whatever_is_admitted_finishes_with_the_right_tokens(seed, policy):
    draw, tasks, cancelled = random.Random(seed), [], set()
    world, longest = small_world(draw, policy)
    for _ in range(30):
        if draw.random() < 0.3:
            tasks += add_anything(world, draw, longest)
        if world.scheduler.tasks and draw.random() < 0.1:
            cancelled.add(victim := draw.choice(list(world.scheduler.tasks.values())))
            world.scheduler.remove(victim)
        world.step(abandon=draw.random() < 0.2, pause_after=draw.randint(1, 10))
        world.check_pages()
    run_until(world, lambda: not world.scheduler.tasks, within_s=5000)
    world.check_pages()
    for task in set(tasks) - cancelled:
        prompt = task.request.prompt
        assert task.tokens[len(prompt) :] == true_reply(prompt, task.request.max_tokens)


@settings(max_examples=60)
@given(seed=SEEDS, policy=st.sampled_from(POLICIES))
def test_the_oldest_request_finishes_however_many_outrank_it(seed, policy):
    draw = random.Random(seed)
    world, longest = small_world(draw, policy)
    oldest = world.add(fresh(longest - 3, seed), 3, priority=2, targets=draw.choice(TARGETS))

    def done():
        while len(world.scheduler.tasks) < 8:
            add_anything(world, draw, longest)
        return oldest.ended

    run_until(world, done, within_s=6 * longest)  # A token each time that it has been starved.


@pytest.mark.parametrize("policy", POLICIES)
def test_two_prompts_that_do_not_fit_together_are_each_computed_about_once(policy):
    world = World(pages=100, policy=policy, max_wait_s=0.5)
    world.add(fresh(1580, 1))
    world.step()
    world.scheduler._admission.check_wait = lambda *_: None
    world.add(fresh(1200, 2))
    run_until(world, lambda: not world.scheduler.tasks, within_s=10)
    assert world.tokens_computed < 1580 + 2 * 1200


def add_a_hog(world, draw):
    count, n = draw.choice([(1, 128), (8, 128), (120, 1), (1024, 1), (4, 4)])
    length, purpose = draw.choice([10, 100, 1000]), draw.choice([Purpose.REPLY, Purpose.READ_AHEAD])
    rest = fresh(length - 2, draw.random())
    world.add_all(
        [fresh(2, draw.random()) + rest for _ in range(count)],
        0 if purpose is Purpose.READ_AHEAD else draw.choice([1, 600]),
        n=n,
        purpose=purpose,
        targets=draw.choice(TARGETS),
        priority=draw.choice([0, 100]),
    )


@settings(max_examples=20)
@given(seed=SEEDS, pages=st.sampled_from([300, 4096]))
def test_a_short_question_is_on_time_beside_any_large_requests(seed, pages):
    draw, world = random.Random(seed), World(pages, max_wait_s=60)
    world.checks_pages = False
    for _ in range(2):
        add_a_hog(world, draw)
    for index in range(4):
        world.run(until_s=world.now_s + draw.uniform(0, 2))
        question = world.add(fresh(40, index), 8)
        run_until(world, lambda question=question: question.ended, within_s=2)
        assert world.ttft_s(question) < 0.8


@pytest.mark.parametrize("ttft_s", [0.8, 3600])
def test_a_document_gets_its_turn_beside_a_batch(ttft_s):
    world = World()
    world.checks_pages = False
    world.add_all([fresh(100, seed) for seed in range(1000)], targets=Targets(ttft_s=ttft_s))
    world.run(until_s=2)
    document = world.add(fresh(2000, -1))
    run_until(world, lambda: document.ended, within_s=12)  # It takes 1.7 s alone, the batch 55 s.


@pytest.mark.parametrize("policy", POLICIES)
def test_a_higher_priority_takes_a_seat_and_gives_it_back(policy):
    world = World(policy=policy, max_num_seqs=2, max_wait_s=0.2)
    usual = [world.add(fresh(20, seed), 400) for seed in range(2)]
    world.run(until_s=0.1)
    urgent = world.add(fresh(20, 3), 8, priority=-1)
    world.run()
    assert world.ttft_s(urgent) < 0.05 and not world.scheduler.preemptions
    assert [task.generated for task in usual] == [400, 400]


def test_seats_are_shared_evenly_between_requests_and_between_tenants():
    def running(world):
        return [world.scheduler.tasks[segment.task_id] for segment in world.step().segments]

    world = World(max_num_seqs=8)
    first = world.add_all([fresh(20, 1)], 900, n=20)
    world.run(until_s=0.3)
    world.add_all([fresh(20, 2)], 900, n=20)
    world.run(until_s=0.6)
    assert sum(task in first for task in running(world)) == 4

    world = World(max_num_seqs=8)
    for tenant in "ab":
        for seed in range(10):
            world.add(fresh(20, seed), 900, tenant=tenant)
        world.run(until_s=world.now_s + 0.5)
    assert sorted(task.request.tenant for task in running(world)) == list("aaaabbbb")


def test_a_tenant_that_floods_the_queue_leaves_another_its_half():
    world = World(max_wait_s=20)
    with pytest.raises(Overloaded):
        for seed in range(100):
            world.add(fresh(2000, seed), tenant="flood")
    world.run(until_s=1)
    document = world.add(fresh(2000, -1), tenant="other")
    run_until(world, lambda: document.ended, within_s=4)  # It takes 1.7 s alone.


def test_large_requests_and_read_aheads_take_nobody_elses_place():
    world = World(max_wait_s=1e9)
    for options in ({"max_tokens": 0, "purpose": Purpose.READ_AHEAD}, {}):
        for _ in range(2):
            world.add_all([[1]] * 8, n=128, **options)
        with pytest.raises(Overloaded, match="limit of 2048"):
            world.add_all([[1]], n=128, **options)
    world.add_all([[1]], n=4)
    world.add_all([[1]], n=128, tenant="another")
    world.run()
    assert not world.scheduler.tasks


@pytest.mark.parametrize("tpot_s", [1e-3, 0.006, 0.01])
def test_a_tight_pace_hardly_slows_anothers_prefill(tpot_s):
    def ttft_s(targets):
        world = World()
        world.add(fresh(20, 1), 4000, targets=targets)
        world.step()
        document = world.add(fresh(500, 2))
        run_until(world, lambda: document.ended, within_s=10)
        return world.ttft_s(document)

    assert ttft_s(Targets(tpot_s=tpot_s)) < 1.2 * ttft_s(Targets())
