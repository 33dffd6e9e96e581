"""Makes one chat template of those that a checkpoint has."""

from collections.abc import Mapping


def one_template(templates: Mapping[str, str], start_marker: str | None) -> str | None:
    """`templates` is by name. `start_marker` is the BOS, if the model's texts begin with one."""
    plain, for_tools = (
        _started(templates.get(name), start_marker) for name in ("default", "tool_use")
    )
    if not (plain and for_tools):
        return plain or for_tools
    # Jinja drops the line end after a tag, and the one at the end of a template.
    for_tools, plain = for_tools.removesuffix("\n"), plain.removesuffix("\n")
    return "{% if tools %}\n" + for_tools + "{% else %}\n" + plain + "{% endif %}"


def _started(template: str | None, start_marker: str | None) -> str | None:
    """A rendered chat is encoded as it stands, so the template must write the one BOS."""
    if not template or not start_marker or "bos_token" in template or start_marker in template:
        return template
    return "{{ bos_token }}{# #}\n" + template
