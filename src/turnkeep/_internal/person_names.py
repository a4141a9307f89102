"""Compare the `by` names that are recorded with requests, decisions and grants."""

from collections.abc import Iterable


def contains_name(names: Iterable[str], name: str) -> bool:
    """Return whether `name` is in `names`, ignoring letter case and outer whitespace."""
    return name.strip().casefold() in (item.strip().casefold() for item in names)
