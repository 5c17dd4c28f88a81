"""Holds back Ctrl-C while a container is between two sound states."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enum conversions that cost 5 µs a call.
from collections.abc import Callable
from typing import Any


def uninterrupted(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a function, and only afterwards the handler of any SIGINT that came meanwhile."""
    handler = _signal.getsignal(_signal.SIGINT)
    pending: list[tuple[Any, ...]] = []
    try:
        holding = callable(handler) and _signal.signal(_signal.SIGINT, lambda *signal: pending.append(signal))
    except ValueError:  # Only the main thread handles signals.
        holding = False
    try:
        return function(*arguments, **keywords)
    finally:
        if holding:
            _signal.signal(_signal.SIGINT, handler)
            if pending:
                handler(*pending[0])
