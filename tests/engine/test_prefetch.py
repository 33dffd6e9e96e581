from firstword.serving.engine.prefetch import PrefetchQueue
from tests.scheduling.test_scheduler import fresh
from tests.scheduling.world import World


def prefetch_after_a_turn(world, prefetches, seed):
    prompt = fresh(100, seed)
    world.add(prompt)
    world.run()
    prefetches.add(next_turn := [*prompt, 1, 2], "")
    return next_turn


def test_a_prefetch_holds_no_page_and_waits_until_no_prompt_does():
    world = World()
    prefetches = PrefetchQueue(world.scheduler)
    next_turn = prefetch_after_a_turn(world, prefetches, 1)
    assert world.cache.available_pages == world.cache.pages
    world.add(fresh(50, 2))
    assert prefetches.take() is None
    world.run()
    assert prefetches.take().prompt == next_turn


def test_a_prefetch_whose_start_was_evicted_is_dropped():
    world = World(pages=10)
    prefetches = PrefetchQueue(world.scheduler)
    prefetch_after_a_turn(world, prefetches, 1)
    newer = prefetch_after_a_turn(world, prefetches, 2)
    assert prefetches.take().prompt == newer
    assert prefetches.take() is None
