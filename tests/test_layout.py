import re
from pathlib import Path

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src" / "crosstune"


def test_the_tests_folders_mirror_the_sources():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert {str(x) for x in folders if not (SOURCE / x).is_dir()} == {"benchmarks", "release"}


def test_the_benchmarks_never_import_the_tests():
    paths = list((TESTS.parent / "benchmarks").rglob("*.py"))
    importing = re.compile(r"^\s*(from|import) tests\b", re.MULTILINE)
    assert paths and not [path for path in paths if importing.search(path.read_text())]
