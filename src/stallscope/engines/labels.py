"""How the data-parallel engines of one server are ordered and named."""

from collections.abc import Iterable


def in_engine_order(labels: Iterable[str]) -> list[str]:
    """Engine 2 comes before engine 10."""
    return sorted(labels, key=lambda label: (len(label), label))


def several_engines(labels: Iterable[str]) -> list[str]:
    """The labels in order, or none for a server with a single engine."""
    named = in_engine_order(filter(None, labels))
    return named if len(named) > 1 else []


def engine_title(label: str) -> str:
    return f"engine {label}"
