"""Small chat templates, each written to have one family's syntax and its fussiness."""

from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from firstword.serving.text.chat import ChatTemplate
from firstword.serving.text.vocabulary import Vocabulary
from tests.conftest import SMALL_MODEL

END = "<|im_end|>"
_MARKERS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[THINK]", "[/THINK]"]
_LISTING = "{% for tool in tools or [] %}TOOL {{ tool | tojson }};{% endfor %}"
_INVITATION = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"


def _template(call="", *, each_message="", opening="", joint="", closing="", invitation=""):
    calls = (
        "{% if m.tool_calls %}" + opening + "{% for call in m.tool_calls %}"
        "{% set f = call.function %}" + call + "{% if not loop.last %}" + joint + "{% endif %}"
        "{% endfor %}" + closing + "{% endif %}"
    )
    turn = "<|im_start|>{{ m.role }}:{{ m.content }}" + (calls if call else "") + END
    turns = "{% for m in messages %}" + each_message + turn + "{% endfor %}"
    return (_LISTING if call else "") + turns + _INVITATION + invitation


def _insisting(condition, complaint):
    return "{% if not (" + condition + ") %}{{ raise_exception('" + complaint + "') }}{% endif %}"


_SHORT_IDS = _insisting("m.role != 'tool' or m.tool_call_id | length == 9", "Nine, please")
_HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"

PLAIN = _template()
ALTERNATING = _template(
    each_message=_insisting("m.role == ['user', 'assistant'][loop.index0 % 2]", "Take turns")
)
HERMES = _template(_HERMES_CALL, joint="{{ '\\n' }}")
LLAMA_3 = _template(
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    each_message=_insisting("m.get('tool_calls', []) | length < 2", "One call at a time"),
)
MISTRAL_LIST, MISTRAL_SPACED_LIST = (
    _template("{{ f | tojson }}", each_message=_SHORT_IDS, opening=opening, joint=", ", closing="]")
    for opening in ("[TOOL_CALLS][", "[TOOL_CALLS] [")
)
MISTRAL_MARKED = _template(
    "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", each_message=_SHORT_IDS
)
FOREIGN_SYNTAX = _template("<invoke {{ f.name }}>{{ f.arguments | tojson }}</invoke>")
THINKING = _template(
    _HERMES_CALL,
    each_message="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
    invitation="{% if enable_thinking is false %}<think> </think> {% endif %}",
)
ALWAYS_THINKING = _template(invitation="[THINK]\n ")


@cache
def vocabulary():
    """The small model's, with other families' control tokens after its own."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMALL_MODEL, "tokenizer.json"))
    tokenizer.add_special_tokens(_MARKERS)
    return Vocabulary(tokenizer)


def vocabulary_size():
    return vocabulary().encode(_MARKERS[-1])[0] + 1


def end_token():
    return vocabulary().encode(END)[0]


@cache
def chat_template(source):
    return ChatTemplate(source, {}, vocabulary())
