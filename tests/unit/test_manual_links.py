"""Every relative link in a Markdown file, and every page that the source names, leads somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = "configs", "docs", "executor", "isolators", "scripts", "tests"
PAGES = sorted([*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))])


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings. A repeated heading gets a number."""
    found, seen = set(), Counter()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def links(page):
    """Yields each relative link as it is written, with the path and the anchor that it names."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|href)="([^"]+)"', text):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `--gpus` flag\n```sh\n# Comment\n```\n[a](#the---gpus-flag) [b](page.md#comment) [`c`](gone.md)\n"
        '<img src="gone.png"> `[d](code.md)` [e](https://example.org/#x)\n'
    )
    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.png"]


def test_each_page_of_the_manual_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        page = waiting.pop()
        reached.add(page)
        waiting += {target for _, target, _ in links(page) if target in PAGES} - reached
    assert set((ROOT / "docs").rglob("*.md")) - reached == set()


def test_each_page_that_the_source_names_exists():
    sources = [path for name in ("executor", "isolators") for path in (ROOT / name).rglob("*.py")]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).is_file()] == []
