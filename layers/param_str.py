"""Parses the ``param_str`` of a Python layer."""

from __future__ import annotations

import json
from typing import Any


def parse_param_str(text: str, *keys: str) -> dict[str, Any]:
    """Return the JSON object in ``text``. Raise ``ValueError`` unless it has exactly ``keys``."""
    arguments = json.loads(text or "{}")
    if not isinstance(arguments, dict):
        raise ValueError(f"param_str must be a JSON object, found {text!r}")
    if set(arguments) != set(keys):
        raise ValueError(f"param_str: expected the keys {sorted(keys)}, found {sorted(arguments)}")
    return arguments
