"""Every Python example in the documentation runs, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import octavo
from octavo.cli.answering import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tiny_model):
    text, names = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example.replace(DEFAULT_MODEL, str(tiny_model)), names)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_in(target), f"{file}#{anchor}"


def test_the_api_reference_is_current_and_whole():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert (ROOT / "docs/api.md").read_text() == script["page"](), "run docs/write_api.py"
    listed = {name.split(".")[0] for _, names in script["SECTIONS"].values() for name in names.split()}
    assert listed >= set(octavo.__all__)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example(example, capsys):
    runpy.run_path(str(example))  # each checks its own result
    assert capsys.readouterr().out
