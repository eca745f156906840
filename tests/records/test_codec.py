import dataclasses
import json
import math

import pytest

from crosstune.records import codec
from tests.records.samples import DEVICE, kernel, record


def through_json(data):
    return json.loads(json.dumps(data, allow_nan=False))


@pytest.mark.parametrize("constant", [1, 1.0, True, -0.0, 2**63, math.inf, -math.inf, math.nan])
def test_a_kernel_keeps_its_key_and_equality(constant):
    original = kernel(constant=constant)
    decoded = codec.decode_kernel(through_json(codec.encode_kernel(original)))
    assert decoded == original
    assert decoded.key == original.key
    assert hash(decoded) == hash(original)


def test_any_nan_keeps_the_key():
    original = kernel(constant=float("nan"))
    assert codec.decode_kernel(through_json(codec.encode_kernel(original))).key == original.key


def test_a_device_keeps_its_key_and_equality():
    decoded = codec.decode_device(through_json(codec.encode_device(DEVICE)))
    assert (decoded, decoded.key) == (DEVICE, DEVICE.key)


def test_a_candidate_stays_equal_and_hashable():
    candidate = record(3).candidate
    assert codec.decode_candidate(through_json(codec.encode_candidate(candidate))) in {candidate}


def test_every_field_is_encoded():
    def fields(instance):
        return {field.name for field in dataclasses.fields(instance)}

    encoded = codec.encode_kernel(kernel())
    assert set(encoded) == fields(kernel())
    assert set(encoded["output"]) == fields(kernel().output)
    assert set(codec.encode_candidate(record(1).candidate)) == fields(record(1).candidate)
    assert set(codec.encode_trial(record(1))) >= fields(record(1)) - {"features"}
