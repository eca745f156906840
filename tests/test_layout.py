from pathlib import Path

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src" / "crosstune"


def test_the_tests_folders_mirror_the_sources():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert {str(x) for x in folders if not (SOURCE / x).is_dir()} == {"benchmarks", "release"}
