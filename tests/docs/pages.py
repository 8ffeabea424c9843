"""The manual's pages, and their fenced blocks."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(markdown):
    return [Block(it[2].strip(), textwrap.dedent(it[3])) for it in _FENCED.finditer(markdown)]
