from benchmarks.tuning.curves import Point, latency_at, speedup

BASELINE = [Point(0, 1, 20.0), Point(100, 60, 10.2), Point(1000, 600, 10.0)]


def test_a_speed_up_runs_from_when_each_first_came_within_three_percent():
    run = [Point(0, 2, 12.0), Point(20, 6, 10.25), Point(50, 12, 9.0)]
    assert speedup(run, BASELINE) == (5, 10)
    assert speedup(BASELINE, run) is None
    assert speedup([Point(0, 3, 9.0)], BASELINE) == (100, 20)


def test_the_latency_at_a_time_is_never_a_later_points():
    assert [latency_at(BASELINE, seconds) for seconds in (0.5, 59, 60)] == [None, 20.0, 10.2]
