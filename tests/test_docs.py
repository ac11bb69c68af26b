"""The Markdown files link only to pages, headings and source files that exist."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

INDEX = ROOT / "docs" / "README.md"
DOCS = sorted(INDEX.parent.rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]
PACKAGES = ("cli", "hub", "member_agent", "sandbox", "sdk", "services")
FOLDERS = (*PACKAGES, "benchmarks", "deploy", "docs", "examples", "protos", "tests", "tools")
# A path from the checkout's root anywhere in code, or the end of a source file's path by itself.
WHOLE_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]*")
PARTIAL_PATH = re.compile(r"\w[\w/]*\.(?:py|proto|js)")
MODULE = re.compile(r"-m ((?:tests|benchmarks)\.[\w.]+)")
# Made by a run, or a Deployment as kubectl names it.
NOT_SOURCE = ("benchmarks/results/", "sandbox/logs/", "deploy/hyperfed")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def links(page):
    """Each relative link as (file, anchor)."""
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@cache
def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    headings = [text.content for opening, text in pairs if opening.type == "heading_open"]
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {*slugs, *(f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count))}


@cache
def source_paths():
    paths = [path for top in FOLDERS for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}" for path in paths]


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def missing_paths(page):
    missing = []
    for code in (token.content for token in tokens(page) if token.type in ("code_inline", "fence")):
        named = [code] if PARTIAL_PATH.fullmatch(code) else WHOLE_PATH.findall(code)
        for path in (path for path in named if not path.startswith(NOT_SOURCE)):
            if not any(real.endswith(f"/{path.rstrip('/.')}") for real in source_paths()):
                missing.append(path)
        for module in MODULE.findall(code):
            file = ROOT / Path(*module.split("."))
            if not (file.is_dir() or file.with_suffix(".py").exists()):
                missing.append(module)
    return missing


@each_page
def test_every_link_resolves(page):
    assert not broken_links(page)


@each_page
def test_every_source_path_exists(page):
    assert not missing_paths(page)


def test_the_index_lists_every_page():
    assert not set(DOCS) - {INDEX} - {file for file, _ in links(INDEX)}


def test_a_faulty_page_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `env` plugin\n"
        "[good](#the-env-plugin) [bad](#other) ![bad](gone.png) `tests/support.py` `gone.py`\n"
        "```sh\ncat examples/gone.yaml && python -m tests.gone\n```\n"
    )

    assert broken_links(page) == ["page.md#other", "gone.png#"]
    assert missing_paths(page) == ["gone.py", "examples/gone.yaml", "tests.gone"]
