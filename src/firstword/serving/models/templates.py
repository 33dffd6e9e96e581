"""Merges a checkpoint's default and tool-use chat templates into one."""

from collections.abc import Mapping


def one_template(templates: Mapping[str, str], bos_text: str | None) -> str | None:
    """`templates` is by name. `bos_text` is the BOS token, if the model's texts begin with one."""
    plain, for_tools = (
        _with_bos(templates.get(name), bos_text) for name in ("default", "tool_use")
    )
    if not (plain and for_tools):
        return plain or for_tools
    # Jinja drops the line end after a tag, and the one at the end of a template.
    for_tools, plain = for_tools.removesuffix("\n"), plain.removesuffix("\n")
    return "{% if tools %}\n" + for_tools + "{% else %}\n" + plain + "{% endif %}"


def _with_bos(template: str | None, bos_text: str | None) -> str | None:
    """A rendered chat is encoded without special tokens added, so the template must write BOS."""
    if not template or not bos_text or "bos_token" in template or bos_text in template:
        return template
    return "{{ bos_token }}{# #}\n" + template
