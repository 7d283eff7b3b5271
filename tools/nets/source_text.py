"""Edits prototxt as text, so that a user's comments and the fields of Caffe forks are kept."""

import re
from collections.abc import Iterator

from google.protobuf import text_encoding, text_format

from mscan.prototxt.schema import Message, NetParameter

_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_TOKEN = re.compile(rf"#.*|(?:(?:{_STRING})\s*)*(?:{_STRING})|[\w.+-]+|\S")


def find_fields(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start offset and end offset of each top-level field of valid prototxt."""
    name, start, depth = "", 0, 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] in "#:,;":
            continue
        if not name:
            name, start = token, match.start()
            continue
        depth += (token[0] in "{[<") - (token[0] in "}]>")
        if not depth:
            yield name, start, match.end()
            name = ""


def list_layers(text: str) -> list[tuple[Message, str]]:
    """Return the message and the text of each layer of a net."""
    blocks = [text[start:end] for name, start, end in find_fields(text) if name == "layer"]
    return [(text_format.Merge(block, NetParameter(), allow_unknown_field=True).layer[0], block) for block in blocks]


def quote_string(value: str) -> str:
    return '"' + text_encoding.CEscape(value.encode(errors="surrogateescape"), as_utf8=False) + '"'


def set_field(text: str, name: str, value: object) -> str:
    """Set a top-level scalar field. None removes it."""
    line = "" if value is None else f"{name}: {quote_string(value) if isinstance(value, str) else value}"
    for field_name, start, end in find_fields(text):
        if field_name == name:
            return text[:start] + line + text[end:]
    return f"{text.rstrip()}\n{line}\n" if line else text


def replace_string(block: str, name: str, value: str) -> str:
    """Replace the value of the string field ``name``, at any depth of one layer's text."""
    tokens = [match for match in _TOKEN.finditer(block) if match[0][0] not in "#:"]
    literal = next(tokens[index + 1] for index, match in enumerate(tokens) if match[0] == name)
    return block[: literal.start()] + quote_string(value) + block[literal.end() :]
