"""Quantities and phrases that several messages share."""

from collections.abc import Iterable, Mapping

NOT_VALID = "not a valid sampler"

_SPANS = (("years", 365.25 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))


def duration(seconds: float) -> str:
    for unit, length in _SPANS:
        if seconds >= 1.5 * length:
            count = seconds / length
            return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_valid_sampler(metrics: Mapping[str, float]) -> bool:
    """Whether results may go without the label `NOT_VALID`."""
    return bool(metrics.get("valid_sampler", 1))
