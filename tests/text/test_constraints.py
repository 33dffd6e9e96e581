import json
import random
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from firstword.errors import InvalidRequest
from firstword.serving.text.calls import HERMES, LLAMA_3
from firstword.serving.text.constraints import GrammarCompiler
from firstword.serving.text.layout import THINK, Layout, OutputConstraints, Schema
from firstword.serving.text.parser import ReplyParser
from firstword.serving.text.vocabulary import Vocabulary
from tests.text.templates import end_token, vocabulary, vocabulary_size
from tests.text.test_parser import JSON_SYNTAXES, LIKE_LLAMA_CALLS, spaced

UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "°F"]}}, "required": ["unit"]}
FUNCTIONS = {"heat": Schema(UNIT), "heat_up": Schema({"additionalProperties": False})}
CELSIUS = '{"unit": "C"}'


@cache
def compiler():
    shown = vocabulary().encode("".join(text for each in JSON_SYNTAXES for text in each.literals))
    return GrammarCompiler(vocabulary(), vocabulary_size(), {end_token()}, shown)


def constraint(layout):
    return compiler().compile(layout)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def accepts(reply, syntax=HERMES, reasoning=None, **constraints):
    held = constraint(Layout(OutputConstraints(**constraints), syntax, reasoning))
    held.advance(vocabulary().encode(reply))
    return held.failure is None and end_token() in allowed(held.masks([])[0])


def babble(held, words, end, seed):
    """What a model that knows nothing says under a grammar."""
    choose, tokens = random.Random(seed).choice, []
    while (token := int(choose(allowed(held.masks([])[0])))) != end:
        held.advance([token])
        tokens.append(token)
        assert len(tokens) < 2000
    assert held.failure is None
    return words.spell(tokens).decode()


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
@pytest.mark.parametrize("one_call", [False, True])
def test_even_random_tokens_make_calls_that_can_be_read(syntax, one_call):
    layout = Layout(
        OutputConstraints(functions=FUNCTIONS, must_call=True, one_call=one_call), syntax
    )
    counts = set()
    for seed in range(12):
        parser = ReplyParser(layout)
        parser.add(babble(constraint(layout), vocabulary(), end_token(), seed), last=True)
        counts.add(len(parser.parts))
        for call in parser.parts:
            right = [{"unit": "C"}, {"unit": "°F"}] if call.name == "heat" else [{}]
            assert call.name in FUNCTIONS and json.loads(call.text) in right
    assert min(counts) == 1
    assert (max(counts) > 1) == bool(syntax.to_next_name and not one_call)


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
def test_text_is_free_until_it_starts_a_call(syntax):
    call, wrong = syntax.write("heat", CELSIUS), syntax.write("heat", '{"unit": "K"}')
    for reply in ("", "No need.", "{ <tool> [TOOL]", call):
        assert accepts(reply, syntax, functions=FUNCTIONS)
    assert not accepts(wrong, syntax, functions=FUNCTIONS)
    assert not accepts(syntax.write("cool", "{}"), syntax, functions=FUNCTIONS)
    assert accepts("Wait. " + call, syntax, functions=FUNCTIONS)
    assert accepts("Wait. " + wrong, syntax, functions=FUNCTIONS) == (not syntax.after_text)


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
def test_with_no_function_allowed_no_call_can_start(syntax):
    assert accepts("No need.", syntax, functions={})
    assert not accepts(syntax.write("heat", CELSIUS), syntax, functions={})


@pytest.mark.parametrize("reasoning", ["", "<think>\nA <tool_call> or {?\n</think>\n\n"])
def test_reasoning_is_free_and_what_follows_is_not(reasoning):
    call = HERMES.write("heat", CELSIUS)
    for constraints, right, wrong in (
        ({"answer": Schema(UNIT)}, CELSIUS, "Warm."),
        ({"functions": FUNCTIONS, "must_call": True}, call, "Warm."),
        ({"functions": FUNCTIONS}, call, call.replace("C", "K")),
        ({"functions": FUNCTIONS}, "Warm.", "<tool_call>Warm."),
    ):
        assert accepts(reasoning + right, reasoning=THINK, **constraints)
        assert not accepts(reasoning + wrong, reasoning=THINK, **constraints)


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
def test_a_format_beside_tools_allows_either(syntax):
    call = ("<|python_tag|>" if syntax is LLAMA_3 else "") + syntax.write("heat", CELSIUS)
    for reply, right in (('{"name": "Ann"}', True), ("[1]", True), (call, True), ("Warm.", False)):
        assert accepts(reply, syntax, functions=FUNCTIONS, answer=Schema({})) == right


def test_whitespace_is_bounded():
    assert accepts(json.dumps({"unit": "C"}, indent=4), answer=Schema(UNIT))
    for blanks in ("  ", "\n\n", "\n" + " " * 25):
        assert not accepts("{" + blanks + CELSIUS[1:], answer=Schema(UNIT))


def test_an_object_gets_other_properties_only_if_it_says_so():
    reply = '{"unit": "C", "more": 1}'
    assert not accepts(reply, answer=Schema(UNIT))
    assert accepts(reply, answer=Schema(UNIT | {"additionalProperties": True}))
    assert accepts(reply, answer=Schema({"allOf": [UNIT, {"required": ["more"]}]}))


def test_masks_for_drafts_stop_at_a_forbidden_one_and_change_nothing():
    layout = Layout(OutputConstraints(answer=Schema({"type": "array"})))
    drafted, stepped = constraint(layout), constraint(layout)
    tokens = vocabulary().encode("[1, 2]")
    for at, token in enumerate(tokens):
        masks = drafted.masks([*tokens[at:], end_token(), end_token()])
        assert len(masks) == len(tokens) - at + 1
        assert list(allowed(masks[-1])) == [end_token()]
        assert drafted.masks([*vocabulary().encode("Ж"), token]) == stepped.masks([]) == masks[:1]
        drafted.advance([token])
        stepped.advance([token])
    assert drafted.failure is None


def test_forced_text_is_spelled_exactly_by_a_tokenizer_that_adds_a_space():
    pieces = ["</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["</s>"])
    words = Vocabulary(tokenizer)
    layout = Layout(OutputConstraints(answer=Schema({"const": "a </s> é"})))
    held = GrammarCompiler(words, len(pieces), {0}, ()).compile(layout)
    assert json.loads(babble(held, words, 0, seed=0)) == "a </s> é"


@pytest.mark.parametrize(
    "keywords", [{"format": "colour"}, {"pattern": "(?<!b)$"}, {"not": {"const": "b"}}]
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_schema(keywords):
    definition = {"type": "string", **keywords}
    assert accepts('"a"', answer=Schema(definition, strict=False))
    assert not accepts("1", answer=Schema(definition, strict=False))
    with pytest.raises(InvalidRequest, match=r"^The schema cannot be enforced: [^\n]*$"):
        accepts('"a"', answer=Schema(definition))


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels > 1 else {}


def chained(references):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(references - 1)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{references - 1}": {"type": "array"}}}


def test_schemas_at_the_limits_work():
    assert accepts("[]", answer=Schema(nested(64)))
    assert accepts("[]", answer=Schema(chained(1000)))


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (nested(65), "limit of 64 levels"),
        (chained(1001), "limit of 1000 references"),
        ({"description": "x" * 2**20}, "limit of 1,048,576 bytes"),
        ({"type": "colour"}, "Invalid type: colour"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "cannot be enforced"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(definition, cause):
    with pytest.raises(InvalidRequest, match=cause):
        accepts("", answer=Schema(definition))


@pytest.mark.parametrize("definition", [nested(150), chained(3000)])
def test_those_limits_are_only_for_strict_schemas(definition):
    assert accepts("[]", answer=Schema(definition, strict=False))
    assert not accepts("{}", answer=Schema(definition, strict=False))


def test_a_lenient_schema_past_the_limit_in_bytes_keeps_its_type_and_costs_others_nothing():
    huge = Schema(UNIT | {"description": "x" * 2**20}, strict=False)
    assert accepts('{"unit": "K"}', answer=huge) and not accepts("[]", answer=huge)
    functions = {"huge": huge, "heat": Schema(UNIT, strict=False)}
    for name in functions:
        assert accepts(HERMES.write(name, '{"unit": "K"}'), functions=functions) == (name == "huge")


@pytest.mark.parametrize(("tools", "choices", "must_call"), [(10, 2000, True), (100, 2000, False)])
def test_many_lenient_tools_with_many_choices_are_not_refused(tools, choices, must_call):
    functions = {f"f{n}": Schema(UNIT, strict=False) for n in range(tools)}
    layout = Layout(OutputConstraints(functions=functions, must_call=must_call))
    held = compiler().compile(layout, choices=choices)
    held.advance(vocabulary().encode(HERMES.write("f7", "{}")))
    assert held.failure is None and bool(held.matchers) == must_call


def test_the_masks_of_a_wide_object_fit_a_vocabulary_that_fills_its_last_word():
    size = vocabulary_size() // 32 * 32
    wide = Schema({"type": "object", "properties": {f"p{n}": UNIT for n in range(60)}}, False)
    compiling = GrammarCompiler(vocabulary(), size, {end_token()}, ())
    held = compiling.compile(Layout(OutputConstraints(answer=wide)))
    (mask,) = held.masks([])
    assert len(held.matchers) > 1 and len(mask) == size // 8
    assert vocabulary().encode("{")[0] in allowed(mask)


@pytest.mark.parametrize("space", ["", " ", "\n    ", "\r\n\t"])
def test_a_llama_call_is_held_to_its_schema_with_any_white_space(space):
    for opening in LLAMA_3.openings:
        for way in LLAMA_3.ways_to_arguments:
            call = space + spaced(f"{opening.trigger}{opening.to_name}heat{way}{CELSIUS}}}", space)
            assert accepts(call, LLAMA_3, functions=FUNCTIONS)
            assert not accepts(call.replace("C", "K"), LLAMA_3, functions=FUNCTIONS)
            assert not accepts(call, LLAMA_3, functions={})


@pytest.mark.parametrize("functions", [FUNCTIONS, {}])
@pytest.mark.parametrize("reply", LIKE_LLAMA_CALLS)
def test_an_answer_that_starts_like_a_llama_call_is_free(reply, functions):
    assert accepts(reply.replace('"f"', '"heat"'), LLAMA_3, functions=functions)


def continues(written, rest, syntax=HERMES, **constraints):
    held = constraint(Layout(OutputConstraints(**constraints), syntax, THINK, written=written))
    held.advance(vocabulary().encode(rest))
    (mask,) = held.masks([])
    return held.failure is None and (mask is None or end_token() in allowed(mask))


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
@pytest.mark.parametrize("must_call", [False, True])
def test_a_call_is_continued_under_its_schema_wherever_it_was_left(syntax, must_call):
    call = syntax.write("heat", '{"unit":"°F"}')
    constraints = {"functions": FUNCTIONS, "must_call": must_call}
    for at in range(1, call.index('F"')):
        assert continues(call[:at], call[at:], syntax, **constraints)
        assert not continues(call[:at], call[at:].replace('F"', 'K"'), syntax, **constraints)


def test_an_answer_in_json_is_continued_under_its_schema():
    assert continues('\n{\n\n"unit":  "', 'C"}', answer=Schema(UNIT))
    assert not continues('{"unit": "', 'K"}', answer=Schema(UNIT))


def test_a_start_that_does_not_fit_is_refused_if_strict_or_forced_and_else_given_way_to():
    lenient, start = Schema(UNIT, strict=False), HERMES.write("heat", '{"unit": "K"}')[:-16]
    assert continues(start, '"}' + HERMES.closing, functions={"heat": lenient})
    assert not continues(start, '" and so on', functions={"heat": lenient})
    assert continues("<tool_call> is a tag", " of ours.", functions={"heat": lenient})
    assert continues("Here it is: ", CELSIUS, answer=lenient)
    assert not continues("Here it is: ", "warm", answer=lenient)
    for written, constraints in (
        (start, {"functions": FUNCTIONS}),
        ("Well", {"answer": Schema(UNIT)}),
        ("Well", {"functions": {"heat": lenient}, "must_call": True}),
    ):
        with pytest.raises(InvalidRequest, match="message to continue"):
            continues(written, "", **constraints)


@pytest.mark.parametrize("drafting", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_a_grammar_that_proves_too_hard_fails_only_a_strict_reply(strict, drafting):
    """A bound on length takes lexer states for every character, and many choices leave each few."""
    schema = Schema({"type": "string", "maxLength": 10_000}, strict)
    held = compiler().compile(Layout(OutputConstraints(answer=schema)), choices=500)
    tokens = vocabulary().encode(json.dumps("Some words. " * 100))
    for at, token in enumerate(tokens):
        mask, *_ = held.masks(tokens[at : at + 3] if drafting else [])
        if held.failure:
            break
        assert token in allowed(mask)
        held.advance([token])
    assert list(allowed(held.masks([])[0])) == [end_token()]
    assert ("the response format" in str(held.failure)) == strict
