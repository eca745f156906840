import re

import pytest

from crosstune.errors import UsageError
from crosstune.frontend.shapes import bind_shapes

TEXT = {"ids": ("batch", "sequence"), "mask": ("batch", "sequence"), "state": ("batch", 8)}


def test_one_shape_binds_the_symbols_of_every_input():
    bound = bind_shapes("m", TEXT, {"mask": (2, 7)})
    assert list(bound.items()) == [("ids", (2, 7)), ("mask", (2, 7)), ("state", (2, 8))]


def test_given_sizes_override_defaults():
    bound = bind_shapes("m", TEXT, {"state": (3, 8)}, {"batch": 1, "sequence": 5})
    assert bound["ids"] == (3, 5)


def test_unnamed_dimensions_are_not_shared():
    with pytest.raises(UsageError, match=r"b is \[\?, 4\].*--shape b=1x4$"):
        bind_shapes("m", {"a": (None, 4), "b": (None, 4)}, {"a": (2, 4)})


@pytest.mark.parametrize(
    ("declared", "given", "flags"),
    [
        (TEXT, {}, "--shape ids=1x128 --shape mask=1x128 --shape state=1x8"),
        (TEXT, {"state": (4, 8)}, "--shape ids=4x128 --shape mask=4x128"),
        ({"image": ("n", 3, "h", "w")}, {}, "--shape image=1x3x224x224"),
        ({"x": None}, {}, "--shape x=1x128"),
    ],
)
def test_suggested_flags_work_when_pasted(declared, given, flags):
    with pytest.raises(UsageError) as refusal:
        bind_shapes("m", declared, given)
    assert str(refusal.value).endswith(flags)
    pasted = {
        name: tuple(map(int, shape.split("x")))
        for name, shape in re.findall(r"--shape (\w+)=(\S+)", flags)
    }
    assert bind_shapes("m", declared, given | pasted) == given | pasted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"idz": (1, 2)}, "idz=1x2 names no input. Use one of: ids, mask, state"),
        ({"ids": (1, 2, 3)}, "has 3 dimensions, but ids has 2"),
        ({"state": (1, 9)}, "fixes dimension 1 of state at 8"),
        ({"ids": (1, 4), "mask": (1, 5)}, r"sequence both 4 \(in ids\) and 5 \(in mask\)"),
        ({"ids": (0, 4)}, "at least 1"),
        ({"ids": (1.5, 4)}, "whole numbers"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(given, message):
    with pytest.raises(UsageError, match=f"^m: .*{message}"):
        bind_shapes("m", TEXT, given)
