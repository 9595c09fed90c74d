"""Signs of a spoiled table, and honest tables that resemble one."""

import numpy as np

from pipeline.scoring.breaks import far_after
from pipeline.scoring.oddities import Beside, lost_rows, repeated_rows

MISSED = np.array([True])


def test_a_heavy_tail_is_seldom_beyond_luck():
    random = np.random.default_rng(0)
    tables = (np.split(random.lognormal(0, 2, (101, 1)), [100]) for _ in range(3000))
    chances = [odd.chance for old, new in tables for odd in Beside(["y"], old, new).oddities(MISSED)]
    assert len(chances) > 10
    assert min(chances) > 0.01 / 50


def test_a_wild_feature_is_odd_and_the_first_snow_is_not():
    random = np.random.default_rng(0)
    old = np.column_stack([random.normal(10, 1, 200), np.zeros(200), np.full(200, np.nan)])
    old[:20, 1], old[0, 0] = random.uniform(0.1, 0.2, 20), np.nan

    def odd(row, is_missed=False):
        return Beside(["price", "snow", "empty"], old, np.array([row])).oddities(np.array([is_missed]))

    assert "'price' = 1000" in odd([1000, 0, 1])[0].reason
    assert odd([np.nan, 0, 1]) == odd([18, 50, 1]) == []
    assert "'price' = 18" in odd([18, 50, 1], is_missed=True)[0].reason


def test_a_value_in_range_is_not_ordinary_after_a_jump():
    year = -10 * np.cos(np.arange(365)[:, None] / 58)
    is_ordinary = [Beside(["t"], year, np.array([[each]])).is_ordinary(MISSED, np.ones(1)) for each in (-9.9, 5)]
    assert is_ordinary == [True, False]


def test_lost_rows_are_odd_unless_few_or_replaced_by_new_ones():
    assert lost_rows(15, 1, 1500).chance < 1e-9
    assert lost_rows(400, 400, 1500) is lost_rows(800, 0, 1500) is lost_rows(5, 0, 12) is None


def test_a_doubled_table_is_odd_and_more_rows_of_few_kinds_are_not():
    seen = np.arange(100, dtype=np.uint64)
    assert "100 of the 100" in repeated_rows(seen, seen).reason
    assert repeated_rows(seen, seen + 100) is repeated_rows(seen % 8, seen % 8) is None


def test_rough_nights_raise_the_bar_and_one_holiday_does_not():
    assert [far_after(nights) for nights in ([], [0.5] * 29 + [250], [6] * 30, [90] * 30)] == [10, 10, 30, 100]
