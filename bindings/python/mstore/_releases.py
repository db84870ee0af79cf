"""Features that need a later release of a library than the rest of mstore does. pyproject.toml's extras agree."""

import re
from typing import Any


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def is_older(library: Any, oldest: str) -> bool:
    """`oldest` is a major and a minor number."""
    return _numbers(library.__version__) < _numbers(oldest)


def require_release(library: Any, oldest: str, feature: str) -> None:
    if is_older(library, oldest):
        name = library.__name__
        raise ImportError(f"{feature} needs {name} {oldest} or later, not {library.__version__}; upgrade {name}")
