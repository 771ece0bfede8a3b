"""The manual: its examples run, its links lead somewhere, and its tables can be regenerated."""

import re

import pytest
from manual import PAGES, examples_of
from processes import ROOT

from benchmarks import figures

# Their examples need transformers.
NEEDS_MODELS = {"language-models.md"}


@pytest.mark.fallback
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, marks=pytest.mark.models if page.name in NEEDS_MODELS else pytest.mark.slow
        )
        for page in PAGES
        if examples_of(page)
    ],
    ids=lambda page: page.name,
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples_of(page):
        exec(example, names)
    assert any("normops" in example for example in examples_of(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_is_in_a_block_that_does_not_run(page):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    others = "\n".join(code for language, code in blocks if language != "python")
    assert not re.search(r"^(import|from) \w+", others, re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_each_row_of_the_composition_page_names_a_test():
    page = (ROOT / "docs/composition.md").read_text()
    rows = re.findall(r"^\| (?!Feature).*", page, re.MULTILINE)
    assert rows
    for row in rows:
        file, test = re.search(r"`(\w+\.py)::(\w+)` \|$", row).groups()
        assert f"\ndef {test}(" in (ROOT / "tests" / file).read_text()


def test_each_generated_table_stands_once():
    names = re.findall(r"<!-- make figures: (\w+) -->", "".join(p.read_text() for p in PAGES))
    assert sorted(names) == sorted([*figures.BENCHMARKS, "families"])


def test_regenerating_a_table_leaves_the_rest_of_its_page(tmp_path):
    def page(first, second):
        blocks = {"first": first, "second": second}.items()
        return "".join(
            f"Prose\n<!-- make figures: {name} -->\n\n{text}\n\n<!-- end of figures -->\n"
            for name, text in blocks
        )

    readme = tmp_path / "README.md"
    readme.write_text(page("old", "kept"))
    figures.fill_block("first", r"new \1", tmp_path)
    assert readme.read_text() == page(r"new \1", "kept")
    with pytest.raises(SystemExit, match=r"(?s)No page has.*measured"):
        figures.fill_block("third", "measured", tmp_path)
