"""The docs' links, anchors and paths lead somewhere, and the errors that they quote are the source's."""

import ast
import functools
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("benchmarks", "deployments", "docs", "flows", "tasks", "tests", "tpu_engine")
FULL_PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./-]*")
# A page may name a folder once, and then give the Python files in it by the end of their paths.
SHORT_PATH = re.compile(r"\w+(?:/\w+)+\.py")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def tokens(page):
    """The page's blocks, each followed by its inline parts."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them of the headings."""
    found = tokens(page)
    headings = [found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    return [link for link in links if link and "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@each_page
def test_repository_paths_exist(page):
    code = [token.content for token in tokens(page) if token.type in ("code_inline", "fence")]
    missing = [path for text in code for path in FULL_PATH.findall(text) if not (ROOT / path).exists()]
    short = [text for text in code if SHORT_PATH.fullmatch(text) and not FULL_PATH.match(text)]
    missing += [path for path in short if not any((ROOT / "tpu_engine").rglob(path))]
    assert missing == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {ROOT / link for link in relative_links(readme)} >= set(others)


def strings_in(path):
    """Yield a file's strings, with an ellipsis in the place of each value of an f-string."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Constant(value=str(text)):
                yield text
            case ast.JoinedStr(values=parts):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in parts)


def test_each_quoted_error_is_in_the_source():
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    quoted = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert len(quoted) == page.count("\n| ") - page.count("\n| Message ") > 0
    files = [path for folder in ("flows", "tasks", "tpu_engine") for path in (ROOT / folder).rglob("*.py")]
    source = "\0".join(text for path in files for text in strings_in(path))
    assert [message for message in quoted if message not in source] == []
