import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import crosstune
from benchmarks import publish, ranges, remote, serving, timings
from benchmarks.conformance import publish as conformance
from benchmarks.corpus import card
from benchmarks.exports import publish as exports
from benchmarks.gpu import publish as gpu
from benchmarks.handover import publish as handover
from benchmarks.language import publish as generation
from benchmarks.precision import publish as precision
from benchmarks.study import publish as study
from benchmarks.tuning import publish as tuning

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    card.PAGE,
    *sorted((ROOT / "docs").glob("*.md")),
]


PUBLISHERS = [publish, study, tuning, card, gpu, remote, conformance, exports, precision, serving]
PUBLISHERS += [ranges, handover, generation, timings]


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_the_tables_are_those_of_the_stored_results(publisher):
    assert publisher.PAGE.read_text() == publisher.page_text()


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading_in_it(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        file = page.parent / path if path else page
        return file.exists() and (not anchor or anchor in anchors(file))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert links or page != PAGES[0], "the pattern finds no link in the README"
    assert not [link for link in links if not leads_somewhere(link)]


def test_the_readme_links_to_every_page():
    links = re.findall(r"\]\(([\w./-]+\.md)\)", prose(PAGES[0]))
    assert {ROOT / link for link in links} == set(PAGES[1:])


def examples(page):
    """Each block of code but pip's, with its language and the lines of output shown after it."""
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    for (language, code), (after, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language != "text" and not code.startswith("pip install"):
            assert after == "text", f"the page shows no output for {code}"
            yield language, code, shown.splitlines()


def line_pattern(shown):
    """`<this>` stands for anything. So do the words around ONNX Runtime in tune's summary."""
    shown = re.sub(r"(reused\.| a run) .*ONNX Runtime.*", r"\1<>ONNX Runtime<>", shown)
    return ".+".join(map(re.escape, re.split(r"<[^>]*>", shown)))


def test_getting_started_prints_what_it_shows(tmp_path):
    steps = list(examples(ROOT / "docs" / "getting-started.md"))
    assert {language for language, _, _ in steps} == {"sh", "python"}
    for language, code, shown in steps:
        arguments = ["-c", code] if language == "python" else ["-m", *shlex.split(code)]
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        refused = shown[0].startswith("crosstune: ")
        assert done.returncode == (2 if refused else 0), f"{code}{done.stdout}{done.stderr}"
        printed = done.stderr if refused else done.stdout
        for line in shown:
            assert re.search(f"(?m)^{line_pattern(line)}$", printed), f"{code}{printed}"


def test_the_readmes_example_runs(tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown.strip() == code.rpartition("# ")[2].strip()


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "usage.md").read_text()
    assert all(getattr(crosstune, name) and name in reference for name in crosstune.__all__)
