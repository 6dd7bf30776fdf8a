"""Numbers and names as people read them."""

from collections.abc import Mapping

from stepkit.base.errors import printable as printable


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{1 if seconds < 10 else 0}f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def rate(steps_per_second: float) -> str:
    return f"{steps_per_second:,.0f} steps/s" if steps_per_second >= 100 else f"{steps_per_second:.3g} steps/s"


def pairs(values: Mapping[str, float]) -> list[tuple[str, str]]:
    return [(printable(name), number(value)) for name, value in values.items()]


def joined(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value}" for name, value in pairs(values))


def waiting(share: float) -> str:
    return f"{share:.0%} waiting on input"
