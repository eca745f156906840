import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crosstune.records import cache

pytestmark = pytest.mark.usefixtures("empty_cache")
KEY = cache.key_for("test")


def python(script, **variables):
    command = [sys.executable, "-c", f"from crosstune.records import cache\n{script}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_an_entry_is_made_once_in_a_private_folder(empty_cache):
    assert cache.read_or_make(KEY, lambda: b"first") == b"first"
    assert cache.read_or_make(KEY, lambda: b"second") == b"first"
    assert empty_cache.stat().st_mode & 0o077 == 0


def test_keys_tell_their_parts_apart():
    parts = [(b"ab", b"c"), (b"a", b"bc"), (b"abc",), ("abc",), (1,), (1.0,), (0.0,), (-0.0,)]
    assert len({cache.key_for(*x) for x in parts}) == len(parts)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(damage, empty_cache):
    cache.write(KEY, b"content")
    (empty_cache / KEY).write_bytes(damage((empty_cache / KEY).read_bytes()))
    assert cache.read_or_make(KEY, lambda: b"again") == b"again" == cache.read(KEY)


def test_an_entry_under_another_name_is_a_miss(empty_cache):
    cache.write(KEY, b"content")
    (empty_cache / KEY).rename(empty_cache / cache.key_for("other"))
    assert cache.read(cache.key_for("other")) is None


def test_a_cache_that_cannot_be_written_fails_nothing(empty_cache):
    empty_cache.write_text("in the way")
    assert cache.read_or_make(KEY, lambda: b"content") == b"content"
    assert cache.read(KEY) is None and empty_cache.read_text() == "in the way"


def test_a_full_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4 << 20)
    cache.write(KEY, b"in use")
    (empty_cache / "notes.txt").write_text("not an entry")
    keys = [cache.key_for(number) for number in range(80)]
    for number, key in enumerate(keys):
        cache.write(key, bytes(100_000))
        os.utime(empty_cache / key, (number, number))
        assert sum(path.stat().st_size for path in empty_cache.iterdir()) <= cache.MAX_BYTES
        assert cache.read(KEY) == b"in use"
    kept = [key for key in keys if cache.read(key)]
    assert 30 < len(kept) < 42 and kept == keys[-len(kept) :]
    assert (empty_cache / "notes.txt").exists()


def test_a_run_that_is_killed_while_writing_leaves_no_entry(empty_cache, monkeypatch):
    killed = python(f"import os\nos.replace = lambda *_: os._exit(9)\ncache.write({KEY!r}, b'x')")
    (partial,) = empty_cache.iterdir()
    assert killed.returncode == 9 and cache.read(KEY) is None
    os.utime(partial, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    for number in range(20):
        cache.write(cache.key_for(number), b"x")
    assert not partial.exists()


def test_a_reader_among_writers_sees_only_whole_entries():
    contents = [bytes([number]) * 200_000 for number in range(4)]

    def use(content):
        return [cache.write(KEY, content) or cache.read(KEY) for _ in range(20)]

    with ThreadPoolExecutor(len(contents)) as pool:
        assert all(x in contents for seen in pool.map(use, contents) for x in seen)


def test_a_change_of_the_source_or_of_tvm_changes_every_key(tmp_path, empty_cache):
    shutil.copytree(cache._PACKAGE, copy := tmp_path / "src" / "crosstune")

    def key(first=""):
        done = python(f"{first}\nprint(cache.key_for('test'))", PYTHONPATH=str(copy.parent))
        return done.stdout.strip() or pytest.fail(done.stderr)

    keys = [key()]
    assert keys == [KEY]
    for name in ("space/cpu/builder.py", "runtime/c/pool.h"):
        edit = f"print(file=open({str(copy / name)!r}, 'a'), flush=True)"
        keys.append(key(f"{edit}\ncache.write(cache.key_for(), b'from code that has changed')"))
    assert not empty_cache.exists()
    (newer := copy.parent / "apache_tvm-99.dist-info").mkdir()
    (newer / "METADATA").write_text("Name: apache-tvm\nVersion: 99\n")
    assert len({*keys, key()}) == 4
