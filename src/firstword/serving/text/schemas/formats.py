"""The formats of strings that are enforced, each as a regular expression for llguidance.

They need no escapes in JSON, so they match what is between the quotes as it stands.
"""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P(\d+W|{_HOURS}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?)"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9A-Fa-f]"


def _groups(least: int, most: int) -> str:
    some = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})"
    return "" if most == 0 else some if least else f"{some}?"


_IPV6 = f"({_groups(8, 8)}|{'|'.join(f'{_groups(n, n)}::{_groups(0, 7 - n)}' for n in range(8))})"
_CIDR4, _CIDR6 = rf"{_IPV4}/(3[0-2]|[12]?\d)", rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_AFTER_SCHEME = rf"(//\[{_IPV6}\])?{_URI_TEXT}(#{_URI_TEXT})?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    # JSON Schema's own.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _SCHEME + _AFTER_SCHEME,
    "uri-reference": _AFTER_SCHEME,
    "uuid": _uuid(),
    # Those that pydantic and zod write with no pattern beside them.
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}(==|[A-Za-z0-9+/]=))?",
    "base64url": r"([\w-]{4})*([\w-]{2}(==|[\w-]=?)?)?",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"ipv4{kind}": _CIDR4 for kind in ("interface", "network")},
    **{f"ipv6{kind}": _CIDR6 for kind in ("interface", "network")},
    **{f"ipvany{kind}": f"{_CIDR4}|{_CIDR6}" for kind in ("interface", "network")},
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "multi-host-uri": _SCHEME + _AFTER_SCHEME,
    "name-email": rf'{_EMAIL}|(?u:[^<>@"\\\x00-\x1F])+ <{_EMAIL}>',
}

FORMATS = {name: "/(?-u:" + p.replace("/", r"\/") + ")/" for name, p in _PATTERNS.items()}

# These say what a string is for, or ask for what no grammar can check. Any string is let through.
DESCRIPTIVE_FORMATS = frozenset(
    {
        "binary",
        "password",
        "path",
        "file-path",
        "directory-path",
        "regex",
        "json-string",
        "zoneinfo",
    }
)
