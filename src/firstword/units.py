"""Durations and sizes as people type them."""

import re

from firstword.errors import FirstwordError

_SPELLINGS_BY_SECONDS = {
    1e-6: "us µs μs microsecond microseconds",
    1e-3: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS_BY_UNIT = {
    unit: seconds for seconds, units in _SPELLINGS_BY_SECONDS.items() for unit in units.split()
}
_PART = re.compile(r"(\d{1,12}(?:[.,]\d{0,12})?|[.,]\d{1,12})\s*([^\W\d]+)\s*")
_SIZE = re.compile(r"(\d+(?:[.,]\d{1,2})?) *([kmgt])(i?)b?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


def parse_duration_s(text: str) -> float:
    """Read `800ms`, `0.8s`, `0,8 s`, `10m` or `1h 30min`. A number with no unit is refused."""
    rest, total_s = text.strip().lower(), 0.0
    if re.fullmatch(r"[\d.,]*\d", rest):
        raise FirstwordError(f"The duration {text!r} has no unit. Write {rest}ms or {rest}s.")
    while (part := _PART.match(rest)) and part[2] in _SECONDS_BY_UNIT:
        number, unit = part.groups()
        if _THOUSANDS_OR_DECIMALS.fullmatch(number):
            whole, fraction = number.replace(",", ""), number.replace(",", ".")
            raise FirstwordError(f"{text!r} can mean {whole}{unit} or {fraction}{unit}. Say which.")
        total_s += float(number.replace(",", ".")) * _SECONDS_BY_UNIT[unit]
        if not (rest := rest[part.end() :]):
            return round(total_s, 9)
    raise FirstwordError(f"{text!r} is not a duration. Write one such as 800ms, 1.5s or 10m.")


def parse_duration_ms(text: str) -> float:
    return round(1000 * parse_duration_s(text), 6)


def parse_size_bytes(text: str) -> int:
    """Read `512MB`, `2GB` or `1.5GiB`. Only `0` needs no unit."""
    if text.strip() == "0":
        return 0
    if not (found := _SIZE.fullmatch(text.strip())):
        raise FirstwordError(f"{text!r} is not a size. Write one like 512MB, 2GB or 1.5GiB.")
    number, prefix, binary = found.groups()
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return round(float(number.replace(",", ".")) * unit)


def format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.3g} MB"
