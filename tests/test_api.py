import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import firstword

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def engine(small_model):
    with firstword.Engine(small_model, cache_memory="200MB") as opened:
        yield opened


def test_a_stream_joins_to_the_whole_reply(engine):
    whole = engine.generate(QUESTION, temperature=0, max_tokens=12)
    stream = engine.stream([{"role": "user", "content": QUESTION}], temperature=0, max_tokens=12)
    assert "Paris" in whole.text
    assert "".join(stream) == whole.text == stream.result().text
    assert stream.result().cached_tokens == whole.prompt_tokens - 1


def test_a_stop_string_ends_the_reply(engine):
    reply = engine.generate(QUESTION, temperature=0, stop=" Paris")
    assert (reply.text, reply.finish_reason) == ("The capital of France is", "stop")


def test_threads_share_an_engine_and_get_their_own_seeds_replies(engine):
    def tell(seed):
        return engine.generate("Tell me a story.", seed=seed, max_tokens=10).text

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(tell, [1, 2, 1, 2]))
    assert texts[0] == texts[2] != texts[1] == texts[3]


def test_closing_a_stream_cancels_it(engine):
    stream = engine.stream("Write a very long essay about rivers.", temperature=0)
    next(stream)
    stream.close()
    assert stream.result().finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([], {}),
        ([{"role": "user"}], {}),
        ("Hi", {"top_p": 2}),
        ("Hi", {"seed": 0.5}),
        ("\ud800", {}),
    ],
)
def test_bad_input_raises_our_error(engine, messages, options):
    with pytest.raises(firstword.FirstwordError):
        engine.generate(messages, **options)


def test_help_imports_nothing_heavy():
    program = "import sys, firstword.cli; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not imported & {"numpy", "tokenizers", "pydantic", "uvicorn", "torch", "plotly"}


def test_stops_and_messages_may_be_any_iterable(engine):
    options = {"max_tokens": 8, "temperature": 0}
    messages = [{"role": "user", "content": "Name three rivers."}]
    expected = engine.generate(messages, stop=[" "], **options).text
    assert expected != engine.generate(messages, **options).text
    assert engine.generate(iter(messages), stop=iter([" "]), **options).text == expected


@pytest.mark.parametrize("name", ["temperature", "seed", "max_tokens"])
def test_a_huge_number_does_not_stop_the_engine(engine, name):
    with closing(engine.stream("Hi", **{name: 10**400})) as stream:
        assert next(stream)
    assert engine.generate("Hi", max_tokens=1).output_tokens == 1


def test_a_dropped_engine_is_freed_once_its_streams_have_ended(small_model):
    engine = firstword.Engine(small_model, threads=1, cache_memory="8MB")
    driver, stream = weakref.ref(engine._runtime.driver), engine.stream("Hi", max_tokens=5, seed=0)
    del engine
    assert stream.result().output_tokens == 5
    del stream
    gc.collect()
    assert driver() is None
