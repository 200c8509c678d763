"""Every code block of the manual runs, and every link leads somewhere."""

import re

import pytest

from pages import ROOT, blocks
from platforms import WINDOWS
from processes import run_python

PAGES = {
    p.relative_to(ROOT).as_posix(): p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
QUICK = ("README.md", "docs/internals.md", "docs/reference/api.md", "docs/reference/cells.md")
RUN = "import os, sys, pages; os.chdir(sys.argv[2]); pages.run(pages.ROOT / sys.argv[1])"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in QUICK else pytest.mark.slow)
        for n in PAGES
        if blocks(PAGES[n])
    ],
)
def test_the_code_runs(name, tmp_path):
    if WINDOWS and {"sh", "c"} & {language for language, _ in blocks(PAGES[name])}:
        pytest.skip("needs bash, make and gcc")
    assert run_python(RUN, name, str(tmp_path)).stdout.endswith(
        f"{len(blocks(PAGES[name]))} blocks\n"
    )


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(PAGES[name])):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        assert not anchor or anchors(target).count(anchor) == 1, f"{path}#{anchor}"


@pytest.mark.parametrize("name", PAGES)
def test_the_files_that_a_page_names_exist(name):
    paths = re.findall(r"[` ]((?:\w+/)+(?:\w+\.(?:py|json|txt))?)[` ]", prose(PAGES[name]))
    folders = ROOT, ROOT / "src" / "recurra"
    assert [path for path in paths if not any((f / path).exists() for f in folders)] == []


def test_the_readme_leads_to_every_page():
    readme = PAGES["README.md"].read_text("utf-8")
    assert [name for name in PAGES if f"({name})" not in readme] == ["README.md"]


def test_every_public_name_and_flag_is_in_the_manual():
    listed = (ROOT / "tests" / "public_names.txt").read_text("utf-8")
    names = re.findall(r"^(?:class (\w+)|(\w+)\(|    (--[\w-]+))", listed, re.MULTILINE)
    words = {w for page in PAGES.values() for w in re.findall(r"[\w-]+", page.read_text("utf-8"))}
    assert names and {*map("".join, names)} - words == set()
