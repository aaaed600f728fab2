"""Numbers, times and paths as people read them."""

from pathlib import PurePath

from triode.pipeline.text import spelled_line


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tokens(number: int) -> str:
    if number < 1000:
        return str(number)
    scaled, unit = (number / 1000, "k") if number < 999_950 else (number / 1e6, "M")
    return f"{scaled:.1f}".removesuffix(".0") + unit


def dollars(cost: float) -> str:
    return f"${cost:.3f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def percent(part: int, whole: int | None) -> str:
    return f"{part / whole if whole else 0:.0%}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def took(milliseconds: int) -> str:
    seconds = milliseconds / 1000
    return f"{seconds:.1f}s" if seconds < 10 else duration(seconds)


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit} ago"
    return "just now"


def short_path(path: str, base: str | PurePath, base_name: str = "") -> str:
    """`path` from `base` on, if it lies there."""
    if PurePath(path).is_relative_to(base):
        path = str(base_name / PurePath(path).relative_to(base))
    return spelled_line(path)
