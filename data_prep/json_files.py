"""Versioned JSON files, validated on reading."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import FORMAT_VERSION, check_format_version, write_bytes


def write_json(path: Path, content: Any) -> None:
    """Write a dict or a dataclass atomically, with ``format_version`` as the first key."""
    fields = content if isinstance(content, dict) else asdict(content)
    text = json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1)
    write_bytes(path, f"{text}\n".encode())


def read_json[Content](path: Path, content_type: type[Content]) -> Content:
    """Read a file of ``write_json`` as ``content_type``, a dataclass or a dict type."""
    try:
        # msgspec's own parser rejects the lone surrogates that stand for file names that are not UTF-8.
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        if "format_version" not in fields:
            raise ValueError("missing required field `format_version`")
        check_format_version(path, fields.pop("format_version"))
        return msgspec.convert(fields, content_type)
    except (ValueError, msgspec.ValidationError) as error:
        raise MscanError(f"{path} is damaged ({error})") from error
