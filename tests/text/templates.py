"""Small chat templates, each written to have one family's syntax and its fussiness."""

from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from firstword.serving.text.chat import ChatTemplate
from firstword.serving.text.vocabulary import Vocabulary
from tests.conftest import SMALL_MODEL

END = "<|im_end|>"
_DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_MARKERS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[THINK]", "[/THINK]"]
_MARKERS += [f"<|{name}|>" for name in ("start", "channel", "message", "end", "call", '"')]
_MARKERS += ["<|tool_call|>", _DEEPSEEK_CALLS]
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

# These have the faults of published templates.
_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
_CALLS_OR_TEXT = "{% if m.tool_calls %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}"
SYSTEM_LAST = (  # And its turns alternate, not counting calls and results.
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}{% set count = namespace(n=0) %}"
    "{% set last_user = turns | selectattr('role', '==', 'user') | list | last %}"
    "{% for m in turns %}{% if m.role != 'tool' and not m.tool_calls %}"
    + _insisting("m.role == ['user', 'assistant'][count.n % 2]", "Take turns")
    + "{% set count.n = count.n + 1 %}{% endif %}"
    "{% if m is sameas last_user %}" + _LISTING + "{% endif %}<|im_start|>{{ m.role }}:"
    "{% if loop.last and m.role == 'user' and system %}{{ system + '\\n\\n' }}{% endif %}"
    + _CALLS_OR_TEXT
    + END
    + "{% endfor %}"
    + _INVITATION
)
ONE_SYSTEM = (  # The last of them.
    "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}"
    + _template(each_message="{% if m.role == 'system' %}{% continue %}{% endif %}")
)
NO_SYSTEM = _template(each_message="{% if m.role == 'system' %}{% continue %}{% endif %}")
TOOLS_IN_FIRST_TURN = (  # Whosever it is.
    "{% set at = 1 if messages[0].role == 'system' else 0 %}{% for m in messages %}"
    + _insisting("m.get('tool_calls', []) | length < 2", "One call at a time")
    + "{% if tools and loop.index0 == at %}<|im_start|>user:"
    + _LISTING
    + "{{ m.content }}"
    "{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}<|im_start|>assistant:"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}<|im_start|>{{ m.role }}:{{ m.content }}{% endif %}"
    + END
    + "{% endfor %}"
    + _INVITATION
)
FIRST_CALL_ONLY = HERMES.replace("in m.tool_calls", "in m.tool_calls[:1]")
NO_RESULTS = _template(
    _HERMES_CALL, each_message="{% if m.role == 'tool' %}{% continue %}{% endif %}"
)
NO_TEXT_BESIDE_CALLS = HERMES.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")
NO_EMPTY_REPLY = _template(each_message=_insisting("m.content or m.role != 'assistant'", "Speak"))
NEEDS_A_TOOL_LIST = HERMES.replace("tools or []", "tools")

# These write calls in other syntaxes than JSON's.
_EACH = "{% for key, value in f.arguments.items() %}"
_VALUE = "{{ value if value is string else value | tojson }}"
_PYTHONS_VALUE = "{{ value | tojson if value is iterable and value is not string else value }}"
QWEN_CODER, QWEN_CODER_JSON = (
    _template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _EACH
        + "<parameter={{ key }}>\n"
        + value
        + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        joint="{{ '\\n' }}",
    )
    for value in (_PYTHONS_VALUE, _VALUE)
)
GLM_4_7 = _template(
    "<tool_call>{{ f.name }}"
    + _EACH
    + "<arg_key>{{ key }}</arg_key><arg_value>"
    + _VALUE
    + "</arg_value>{% endfor %}</tool_call>"
)
MINICPM_5 = _template(
    '<function name="{{ f.name }}">' + _EACH + '<param name="{{ key }}">'
    "{{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}"
    "</param>{% endfor %}</function>",
    joint="{{ '\\n' }}",
)
PYTHONIC = _template(  # It escapes nothing.
    "{{ f.name }}(" + _EACH + "{{ key }}="
    """{{ "'" ~ value ~ "'" if value is string else """
    "value | tojson if value is mapping else value }}"
    "{{ ', ' if not loop.last }}{% endfor %})",
    opening="<|tool_call_start|>[",
    joint=", ",
    closing="]<|tool_call_end|>",
)
PYTHONIC_BARE = _template(
    "{{ f.name }}(" + _EACH + "{{ key }}={{ value | tojson }}{% endfor %})",
    opening="[",
    closing="]",
)
GEMMA_4 = (  # It puts text after the calls, and only its invitation has an empty thought.
    """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"
    + _LISTING
    + "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.reasoning_content %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}"
    "{{ show(c.function.arguments) }}<tool_call|>{% endfor %}{{ m.content }}<|im_end|>{% endfor %}"
    + _INVITATION
    + "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
)
HARMONY = (  # It reads one call a message, and names a result after the latest.
    "Effort: {{ reasoning_effort }}." + _LISTING + "{% set latest = namespace() %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set latest.f = m.tool_calls[0].function %}"
    "{{ raise_exception('Not both') if m.thinking and m.content }}"
    "{% if m.thinking or m.content %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.thinking or m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ latest.f.name }}<|channel|>commentary json<|message|>"
    "{{ latest.f.arguments | tojson }}<|call|>{% else %}"
    "<|start|>{{ latest.f.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

# These drop the calls of a message.
SMOLLM_3 = (
    "{% for tool in xml_tools %}{{ tool }}{% endfor %}"
    "{{ 'Write <tool_call> and an <args-json-object>.' if xml_tools }}{# <think> #}" + PLAIN
)
GRANITE_3_1 = _LISTING + "{{ 'Write <|tool_call|>.' if tools }}<|end_of_role|>" + PLAIN
DEEPSEEK_V3 = _template(  # It lists no tools, and fails on arguments that are not a text.
    each_message="{% for c in m.tool_calls %}"
    + _DEEPSEEK_CALLS
    + "{{ '```json' + c.function.arguments }}{% endfor %}"
)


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
