"""What a model with sliding layers keeps of their pages."""

from types import SimpleNamespace

import pytest

from firstword.errors import FirstwordError
from firstword.serving.engine.core import EngineCore
from firstword.serving.engine.runtime import Runtime
from firstword.serving.scheduling.request import Purpose
from firstword.serving.scheduling.step import NO_PAGE, WindowPool
from firstword.settings import Settings
from tests.scheduling.test_scheduler import fresh
from tests.scheduling.world import World, true_reply

WINDOW, STEP = 64, 128  # Four pages and eight.


def sliding(window_pages, pages=4096, **options):
    window = WindowPool(WINDOW, window_pages, page_bytes=1)
    return World(pages, window=window, max_num_batched_tokens=STEP, **options)


def ask(world, prompt, max_tokens=1, **options):
    computed = world.tokens_computed
    task = world.add(prompt, max_tokens, **options)
    world.run()
    world.check_pages()
    assert task.ended
    assert task.cached_tokens == len(task.tokens) - bool(max_tokens) - (
        world.tokens_computed - computed
    )
    return task


def flood(world, count, length=800, seed=100):
    for number in range(count):
        ask(world, fresh(length, seed + number))


def test_a_long_prompt_holds_only_its_window_and_its_step():
    world = sliding(4096, policy="fcfs")
    world.add(fresh(2000, 1), 40)
    held = []
    while step := world.step():
        held += [sum(page != NO_PAGE for page in step.segments[0].window_pages)]
    assert (max(held), held[-1]) == ((WINDOW + STEP) // 16, WINDOW // 16 + 1)


@pytest.mark.parametrize("shared", [0, 1, 15, 16, 17, 63, 64, 65, 250, 399])
def test_while_there_is_room_any_prefix_is_reused_to_the_token(shared):
    world, first = sliding(40), fresh(400, 1)
    ask(world, first)
    assert ask(world, [*first[:shared], 5000, 5001]).cached_tokens == shared


@pytest.mark.parametrize(
    "shared", [1203, 1200, 1160, 1502, 1460], ids=["prompt", "revised", "slack", "reply", "cut"]
)
def test_the_ends_of_a_prompt_and_a_reply_outlast_the_middles_of_others(shared):
    world = sliding(100)
    turn = ask(world, fresh(1203, 1), 300)
    flood(world, 6)
    assert ask(world, [*turn.tokens[:shared], 5000, 5001]).cached_tokens == shared


@pytest.mark.parametrize("others", [0, 3, 6, 9])
def test_a_next_turn_hits_for_as_long_as_its_ordinary_pages_last(others):
    def cached_tokens(world):
        turn = ask(world, fresh(800, 1), 10)
        flood(world, others)
        return ask(world, [*turn.tokens, 5000]).cached_tokens

    expected = cached_tokens(World(360))
    assert cached_tokens(sliding(90, pages=360)) == expected == (809 if others <= 6 else 0)


def test_a_hit_stops_at_the_last_whole_window_and_a_fork_is_missed_only_once():
    world, system = sliding(100), fresh(500, 1)
    ask(world, [*system, *fresh(600, 2)])
    flood(world, 3)
    assert world.cache.cached_length(system, "") == 0
    assert ask(world, [*system, *fresh(600, 3)]).cached_tokens == 0
    for seed in (4, 5):
        flood(world, 4, seed=100 * seed)
        assert ask(world, [*system, *fresh(600, seed)]).cached_tokens == 500


def test_a_fork_that_a_read_ahead_made_is_kept_too():
    world, system = sliding(100), fresh(500, 1)
    for seed in (2, 3):
        ask(world, [*system, *fresh(600, seed)], 0, purpose=Purpose.READ_AHEAD)
    flood(world, 4)
    assert ask(world, [*system, 5000]).cached_tokens == 500


def test_a_burst_of_one_off_prompts_spares_the_window_of_a_prefix_in_use():
    world = sliding(40)
    first = ask(world, fresh(480, 1))
    second = ask(world, [*first.tokens, *fresh(300, 2)])
    flood(world, 30, 100)
    assert ask(world, [*second.tokens, 5000]).cached_tokens >= 480


def test_a_long_conversation_keeps_only_its_last_turns():
    world = sliding(70)
    other = ask(world, fresh(300, 0))
    tokens = []
    for seed in range(1, 13):
        tokens = ask(world, [*tokens, *fresh(200, seed)]).tokens
    assert ask(world, [*other.tokens, 5000]).cached_tokens == 300


def test_a_pinned_prompt_holds_only_its_last_window_and_serves_every_partition():
    world = sliding(20)
    ask(world, fresh(700, 0), 0, purpose=Purpose.PIN)
    flood(world, 3)
    assert [pool.held for pool in world.cache.usage()] == [704, WINDOW + 16]
    for name in "ab":
        assert ask(world, [*fresh(700, 0), 1], partition=name).cached_tokens == 700


def test_the_status_and_the_limits_on_pins_go_by_the_fuller_pool():
    world = sliding(10)
    core = EngineCore(Settings(), world.cache, world.true_cost, [])
    processor = SimpleNamespace(tokenize_until_next_words=lambda tokens: tokens, context_tokens=900)
    driver = SimpleNamespace(stats=core.stats())

    class Pinning(Runtime):
        def run(self, job):
            ask(world, job.prompt, 0, purpose=Purpose.PIN)
            driver.stats = core.stats()

    runtime = Pinning(processor=processor, driver=driver, targets=None)
    runtime.pin(fresh(700, 0))
    stats = driver.stats
    assert (stats.held_share, stats.filled_share, stats.cache_tokens) == (0.5, 1, 16 * 4096)
    assert processor.context_tokens == 900
    with pytest.raises(FirstwordError, match="over half the cache"):
        runtime.pin(fresh(5, 1))


def test_the_choices_of_a_request_share_its_prompt():
    world = sliding(24)
    tasks = world.add_all([fresh(700, 1)], 30, n=4)
    world.run()
    assert [task.cached_tokens for task in tasks] == [0, 699, 699, 699]
    assert all(task.tokens[700:] == true_reply(fresh(700, 1), 30) for task in tasks)


@pytest.mark.parametrize("window_pages", [5, 6, 12])
def test_tasks_that_outgrow_the_window_pool_are_preempted_and_all_finish(window_pages):
    world = sliding(window_pages)
    tasks = [world.add(fresh(30, seed), 150) for seed in range(4)]
    world.run(until_s=60)
    assert world.scheduler.preemptions > 0
    assert all(task.tokens[30:] == true_reply(task.request.prompt, 150) for task in tasks)
