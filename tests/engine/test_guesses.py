from firstword.serving.engine.prefetch import Guesses
from firstword.serving.scheduling.request import Purpose, Request
from tests.scheduling.test_scheduler import fresh
from tests.scheduling.world import World


def guess_after_a_turn(world, guesses, seed):
    prompt = fresh(100, seed)
    world.add(prompt)
    world.run()
    request = Request(prompt=[*prompt, 1, 2], max_tokens=0, purpose=Purpose.READ_AHEAD)
    guesses.add(request, reply=None)
    return request


def test_a_guess_holds_no_page_and_waits_for_a_lull():
    world = World()
    guesses = Guesses(world.scheduler)
    request = guess_after_a_turn(world, guesses, 1)
    assert world.cache.available_pages == world.cache.pages
    world.add(fresh(50, 2))
    assert guesses.take() is None
    world.run()
    assert guesses.take() == (request, None)


def test_a_guess_whose_start_was_evicted_is_dropped():
    world = World(pages=10)
    guesses = Guesses(world.scheduler)
    guess_after_a_turn(world, guesses, 1)
    newer = guess_after_a_turn(world, guesses, 2)
    assert guesses.take() == (newer, None)
    assert guesses.take() is None
