import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosstune.records import codec
from crosstune.records.devices import named_device
from crosstune.records.logs import reader
from crosstune.records.logs.reader import Unreadable, is_log, read_log
from crosstune.records.types import Primitive, Record, Status
from tests.records.logs import ansor_line, metaschedule_line

V100 = named_device("v100", [])
TEXT = "".join(f"{ansor_line(threads)}\n" for threads in (2, 4, 8))


def parse(line):
    return reader._parse(1, line, V100)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content)
        assert is_log(tmp_path / "log")
        return list(read_log(tmp_path / "log", V100))

    return read


@pytest.mark.parametrize("line", [ansor_line(), metaschedule_line()])
def test_both_tuners_give_one_program_the_same_features(line):
    record = parse(line)
    # A block makes 8 rows by 32 columns, 8 steps of depth at a time, on 4 by 8 threads.
    expected = {
        "blocks": 8,
        "block_threads": 32,
        "register_tile": 8,
        "virtual_threads": 2,
        "shared_bytes": 4 * (8 * 8 + 8 * 32),
        "ops_per_load": 8 * 8 / (2 * 8 + 8 * 4),
        "warp_fill": 1,
        "widest_load": 4,
        "unroll": 64,
        "input_run": 8,
        "weight_run": 32,
        "input_conflicts": 2,  # Four threads read 16 floats apart, on 32 banks.
        "weight_conflicts": 1,
        "store_sectors": 2,  # Threads store every other float.
        "thread_registers": 8 + (2 + 4) + 24,
        "resident_blocks": 32,
        "occupancy": 8 * 32 / (80 * 2048),
    }
    assert {name: record.features.derived[name] for name in expected} == pytest.approx(expected)
    assert (record.kernel.op, record.kernel.flops, record.latency_s) == ("matmul", 65536, 0.002)
    assert (64, 2, 8, 1, 2) in [p.numbers for p in record.features.primitives if p.kind == "split"]
    assert any(p.kind == "bind" and "threadIdx.x" in p.names for p in record.features.primitives)


def test_sampled_values_and_block_names_are_filled_in():
    pragma = Primitive("pragma", (64,), ("root", "meta_schedule.unroll_explicit"))
    assert pragma in parse(metaschedule_line()).features.primitives


def test_a_convolution_is_one_kernel_however_its_padding_is_written():
    def kernel(pad):
        return parse(ansor_line(key=["conv2d_layer", 8, 16, 28, 28, 32, 5, 5, 2, pad])).kernel

    assert kernel("SAME") == kernel(2) != kernel("VALID") == kernel(0)
    assert kernel("SAME").output.shape == (8, 14, 14, 32)


def test_a_workloads_index_is_no_part_of_its_identity():
    first = parse(metaschedule_line(0))
    assert first == parse(metaschedule_line(7))
    assert first.kernel != parse(metaschedule_line(0, rows=64)).kernel


def test_the_timestamp_is_no_feature():
    first, second = (parse(ansor_line(timestamp=t)) for t in (1, 2))
    assert first != second and first.features == second.features


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (ansor_line(costs=[1e10], error=2), Status.BUILD_ERROR),
        (ansor_line(costs=[1e10], error=7), Status.TIMEOUT),
        (ansor_line(costs=[0.1], error=5), Status.WRONG),
        (ansor_line(costs=[1e10]), Status.FAILED),
        (ansor_line(costs=[0]), Status.FAILED),
        (metaschedule_line(costs=[10**10]), Status.FAILED),
        (metaschedule_line(costs=None), Status.FAILED),
        (metaschedule_line(costs=[]), Status.FAILED),
        (metaschedule_line(costs=[0.3, 0.1, 0.2]), Status.OK),
    ],
    ids=range(9),
)
def test_statuses(line, status):
    record = parse(line)
    assert record.status is status
    assert record.latency_s == (0.2 if status is Status.OK else float("inf"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n  \n# a comment\n"])
def test_packaging_changes_nothing(read, pack, encoding, newline):
    assert read(pack(TEXT.replace("\n", newline).encode(encoding))) == read(TEXT.encode())


def test_bad_lines_are_numbered_and_the_rest_is_kept(read):
    lines = [
        "# made by hand",
        ansor_line(2),
        "Traceback",
        "[" * 10**5,
        ansor_line(4),
        ansor_line()[:90],
    ]
    entries = read("\n".join(lines).encode() + b"\n\xff" + ansor_line().encode())
    assert [e.line for e in entries if isinstance(e, Unreadable)] == [3, 4, 6, 7]
    assert sum(isinstance(entry, Record) for entry in entries) == 2


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
def test_a_cut_off_archive_gives_what_it_has(read, pack):
    text = "".join(f"{ansor_line(timestamp=t**3)}\n" for t in range(400))
    packed = pack(text.encode())
    *records, last = read(packed[: len(packed) * 3 // 4])
    assert len(records) > 100 and records == read(text.encode())[: len(records)]
    assert last.line == len(records) + 1 and "cut off" in last.reason


def test_an_endless_line_is_skipped_as_one(read, monkeypatch):
    monkeypatch.setattr("crosstune.records.logs.text._LONGEST_LINE", 1000)
    first, long, last = read(f"{ansor_line()}\n{'x' * 5000}\n{ansor_line()}".encode())
    assert first == last and long == Unreadable(2, "it is too long")


def test_a_workload_key_is_never_evaluated(tmp_path):
    row = json.loads(ansor_line())
    row["i"][0][0] = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert isinstance(parse(json.dumps(row)), Unreadable) and not (tmp_path / "made").exists()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([ansor_line(), metaschedule_line()]),
    st.lists(st.integers(0, 30), min_size=1, max_size=7),
    st.sampled_from([None, -1, 0, 1.5, float("nan"), 10**400, True, "x", [], [[]], [0], {}]),
)
def test_any_wrong_value_gives_a_skip_or_a_storable_record(line, path, value):
    row = place = json.loads(line)
    for step in path:
        key = list(place)[step % len(place)] if isinstance(place, dict) else step % len(place)
        parent, place = place, place[key]
        if not isinstance(place, list | dict) or not place:
            break
    parent[key] = value
    entry = parse(json.dumps(row))
    if isinstance(entry, Record):
        json.dumps([codec.encode_trial(entry), codec.encode_kernel(entry.kernel)], allow_nan=False)
        assert entry.latency_s > 0 and min(entry.features.derived.values()) >= 0
