"""Formats prototxt with one line for each field of a layer."""

from __future__ import annotations

import re

from google.protobuf import text_format

from mscan.prototxt.schema import Message

_STARTS_NEW_LINE = re.compile(r" {0,2}[^ }]|}")  # a top-level line, or a direct field of a layer


def render_prototxt(message: Message) -> str:
    """Return a net or a solver as text. Protobuf does the quoting, so any path or name stays a string."""
    lines = []
    for line in text_format.MessageToString(message).splitlines():
        if _STARTS_NEW_LINE.match(line):
            lines.append(line)
        else:
            lines[-1] += " " + line.strip()
    return "\n".join(lines) + "\n"
