import pytest

from crosstune.measure import compare


def test_paired_ratios_cancel_drift(monkeypatch):
    """The machine slows by a tenth in every round, and `theirs` always takes 1.5x as long."""
    now, pauses = [0.0], []
    monkeypatch.setattr(compare.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(compare.time, "sleep", pauses.append)
    order = []

    def call(name, cost_s):
        def run():
            if len(order) < len(pauses):
                order.append(name)
            now[0] += cost_s * 1.1 ** ((len(pauses) - 1) // 2)

        return run

    result = compare.compare({"ours": call("ours", 0.01), "theirs": call("theirs", 0.015)}, 5)
    assert result.ratios("ours", "theirs") == pytest.approx([1.5] * 5)
    assert result.latency_s("ours") == pytest.approx(0.01 * 1.1**2)
    assert order[:4] == ["ours", "theirs", "theirs", "ours"]
