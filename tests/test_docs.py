import re
import subprocess
import sys
from pathlib import Path

import pytest

import crosstune
from benchmarks import publish, remote
from benchmarks.conformance import publish as conformance
from benchmarks.corpus import card
from benchmarks.exports import publish as exports
from benchmarks.gpu import publish as gpu
from benchmarks.study import publish as study
from benchmarks.tuning import publish as tuning

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "publisher", [publish, study, tuning, card, gpu, remote, conformance, exports]
)
def test_the_tables_are_those_of_the_stored_results(publisher):
    assert publisher.PAGE.read_text() == publisher.page_text()


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", card.PAGE, *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_the_readmes_example_runs(tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown.strip() == code.rpartition("# ")[2].strip()


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "usage.md").read_text()
    assert all(getattr(crosstune, name) and name in reference for name in crosstune.__all__)
