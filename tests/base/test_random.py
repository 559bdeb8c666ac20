import numpy as np
from scipy import stats

from nbkit.base import random
from nbkit.base.random import Purpose


def test_noise_is_normal_and_independent_between_steps_and_seeds():
    first, later, other = (
        random.normal(s, Purpose.NOISE, n, 50_000) for s, n in [(0, 0), (0, 1), (1, 0)]
    )
    assert stats.kstest(first, "norm").pvalue > 0.01
    correlations = np.corrcoef([first, later, other, np.roll(first, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 0.02


def test_a_sample_does_not_depend_on_how_many_follow():
    longer = random.normal(3, Purpose.NOISE, 7, 1000)
    np.testing.assert_array_equal(random.normal(3, Purpose.NOISE, 7, 13), longer[:13])


def test_a_series_can_be_entered_anywhere():
    noise = random.Purpose.NOISE
    words, values = random.bits(3, noise, 5, 60), random.normal(3, noise, 5, 60)
    for first in range(40):
        np.testing.assert_array_equal(random.bits(3, noise, 5, 19, first), words[first:][:19])
        np.testing.assert_array_equal(random.normal(3, noise, 5, 19, first), values[first:][:19])
