import numpy as np

from crosstune.learn.models.joint import joint
from tests.learn.synthetic import on, trials


def test_an_unseen_device_is_interpolated_but_never_extrapolated():
    model, records = joint(), trials(64, 40)
    model.train(on("few", records, cores=2) + on("many", trials(64, 40, seed=1), cores=16), 20)
    few, between, many, more = (
        model.score([record.features for record in on("unseen", records, cores=cores)])
        for cores in (2, 6, 16, 128)
    )
    assert np.array_equal(many, more)
    assert not np.allclose(between, few) and not np.allclose(between, many)
