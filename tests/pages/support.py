"""Parses the pages that mscan writes."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

HOSTILE_NAME = "<img src=x onerror=alert(1)>\"'&amp;.jpg"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.text += data + "\n"

    def find_elements(self, key, value):
        """Return the attributes of each element whose ``key``, an attribute or "tag", equals ``value``."""
        return [element for element in self.elements if element.get(key) == value]

    def parse_chart(self, title):
        (element,) = self.find_elements("alt", title)
        return ElementTree.fromstring(base64.b64decode(element["src"].removeprefix("data:image/svg+xml;base64,")))

    def assert_self_contained(self):
        urls = [element[key] for element in self.elements for key in ("src", "href") if key in element]
        assert all(url.startswith("data:image/") for url in urls)
        assert not self.find_elements("tag", "script")
        (policy,) = self.find_elements("http-equiv", "Content-Security-Policy")
        assert policy["content"] == "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
