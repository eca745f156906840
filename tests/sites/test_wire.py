import io
import math

import numpy as np
import pytest

from crosstune.measure.agent import TimerSetup
from crosstune.measure.host import this_machine
from crosstune.records.types import Failure, Status
from crosstune.sites.wire import Wire
from tests.sites.contract import SPACE


def sent(*values):
    wire = Wire(io.BytesIO(), stream := io.BytesIO())
    for value in values:
        wire.send(value)
    return stream.getvalue()


def reading(content):
    return Wire(io.BytesIO(content), io.BytesIO())


def test_values_keep_their_types():
    value = [
        TimerSetup(SPACE.device, b""),
        this_machine(False),
        (SPACE.kernel, math.inf),
        {1: b"\n"},
    ]
    wire = reading(sent(value, Failure(Status.CRASH, "é"), np.array(True)))
    assert wire.receive() == value
    assert wire.receive().status is Status.CRASH
    assert wire.receive().dtype == bool


def test_a_batchs_code_travels_once():
    code = bytes(100_000)
    content = sent((b"a", code), (b"b", code), (b"b", b"other"))
    wire = reading(content)
    assert [wire.receive() for _ in range(3)] == [(b"a", code), (b"b", code), (b"b", b"other")]
    assert len(content) < 101_000


def test_a_message_that_is_cut_anywhere_is_never_taken_for_a_whole_one():
    content = sent((np.arange(3), b"code"))
    for end in range(len(content)):
        with pytest.raises(EOFError):
            reading(content[:end]).receive()
