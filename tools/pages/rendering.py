"""Renders the templates. Every value is autoescaped and none is marked safe, so a file name can only be text."""

import base64
from typing import Any

import jinja2


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_page(template_name: str, **context: Any) -> bytes:
    """Render a file of ``templates/`` as UTF-8. The undecodable bytes of a file name become question marks."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mscan.tools.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template_name).render(context).encode(errors="replace")
