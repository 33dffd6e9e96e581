from hypothesis import given, settings
from hypothesis import strategies as st

from firstword.serving.server.openai.responses.store import (
    ItemChain,
    ResponseStore,
    StoredItem,
    StoredResponse,
)


def response(name, earlier=None, size_bytes=1_000):
    items = [StoredItem(f"item {name}", b"x" * size_bytes)]
    return StoredResponse(name, b"{}", ItemChain.after(earlier and earlier.chain, items), 1)


def chain(store, length, tenant=""):
    last = None
    for number in range(length):
        store.add(tenant, last := response(str(number), last))
    return last


def test_a_chain_takes_memory_in_proportion_to_its_length():
    short, long = ResponseStore(), ResponseStore()
    chain(short, 1_000)
    assert len(chain(long, 10_000).chain.all_items()) == 10_000
    assert long.size_bytes < 10.1 * short.size_bytes


def test_a_response_expires_and_its_continuation_stays_whole():
    now_s = 0
    store = ResponseStore(age_s=10, clock=lambda: now_s)
    store.add("", first := response("first"))
    now_s = 6
    store.add("", response("second", first))
    now_s = 12
    assert (store.response("", "first"), store.item("", "item first")) == (None, None)
    items = store.response("", "second").chain.all_items()
    assert [item.id for item in items] == ["item first", "item second"]
    now_s = 16
    assert (store.response("", "second"), store.size_bytes) == (None, 0)


def test_a_key_neither_sees_nor_displaces_the_responses_of_another():
    store = ResponseStore(50_000)
    store.add("ann", response("hers"))
    for number in range(100):
        store.add("bob", response(str(number)))
    assert store.response("ann", "hers") and store.response("bob", "99")
    assert not (store.response("bob", "hers") or store.item("bob", "item hers"))
    assert not store.response("bob", "0")


def test_a_response_that_cannot_fit_displaces_none():
    store = ResponseStore(50_000)
    store.add("", response("small"))
    store.add("", response("large", size_bytes=50_000))
    assert store.response("", "small") and not store.response("", "large")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9_000), st.booleans()), max_size=30))
def test_the_size_is_that_of_all_that_is_held_and_within_the_limit(steps):
    store, made = ResponseStore(30_000), []
    for number, (other, size_bytes, deletes) in enumerate(steps):
        earlier = made[other] if other < len(made) else None
        made.append(response(str(number), earlier, size_bytes))
        store.add("", made[-1])
        if deletes and store.response("", str(other)):
            store.remove("", str(other))
        kept = [each for each in made if store.response("", each.id)]
        turns = {turn for each in kept for turn in each.chain.turns()}
        assert store.size_bytes == sum(each.own_bytes for each in (*kept, *turns)) <= 30_000
