"""A large model comes as several GGUF files, numbered in their names."""

import re

_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>00\d{3})\.gguf")


def split_names(name: str) -> list[str]:
    """The names of all the parts, in order, from that of any one."""
    if not (found := _NUMBERED.fullmatch(name)):
        return [name]
    stem, count = found["stem"], int(found["count"])
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)] or [name]
