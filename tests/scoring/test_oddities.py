"""Signs of a spoiled table, and honest tables that resemble one."""

import math

import numpy as np
import pytest

from pipeline.scoring.oddities import lost_rows, odd_features, odd_labels, repeated_rows

HOURS = np.arange(1524)
SEASON = (100 + 30 * np.sin(HOURS / 200) + np.sin(HOURS))[:, None]


def test_a_heavy_tail_is_no_odd_label():
    random = np.random.default_rng(0)
    found = [odd_labels(["y"], *np.split(random.lognormal(0, 2, (101, 1)), [100]), []) for _ in range(5000)]
    assert sum(map(bool, found)) > 3
    assert sum(each.chance < 0.01 / 50 for each in found if each) == 0


def test_a_quiet_day_in_another_unit_is_odd_and_a_new_level_is_not():
    old, new = np.split(SEASON, [1500])
    assert odd_labels(["y"], old, 100 * new, []).chance == 0
    assert odd_labels(["y"], old, new + 300, []) is None


@pytest.mark.parametrize(("label", "lapses"), [(400, True), (10_000, False)])
def test_a_far_label_lapses_as_rows_follow_it_unless_it_is_wild(label, lapses):
    old, new = np.split(SEASON.copy(), [1500])
    new[0] = label
    assert f"'y' = {label}" in odd_labels(["y"], old, new[:5], []).reason
    assert (odd_labels(["y"], old, new, []) is None) == lapses


def test_a_wild_feature_is_odd_and_the_first_snow_is_not():
    random = np.random.default_rng(0)
    old = np.column_stack([random.normal(10, 1, 200), np.zeros(200), np.full(200, np.nan)])
    old[:20, 1], old[0, 0] = random.uniform(0.1, 0.2, 20), np.nan
    names = ["price", "snow", "empty"]
    assert "'price' = 1000" in odd_features(names, old, np.array([[1000, 0, 1], [np.nan, 0, 1]])).reason
    assert odd_features(names, old, np.array([[14.0, 50, 1]])) is None


def test_lost_rows_are_odd_unless_few_or_shown_to_do_no_harm():
    assert lost_rows(15, 1500, math.inf).chance < 1e-9
    assert lost_rows(15, 1500, 1.1) is lost_rows(800, 1500, math.inf) is lost_rows(5, 12, math.inf) is None


def test_a_doubled_table_is_odd_and_more_rows_of_few_kinds_are_not():
    seen = np.arange(100, dtype=np.uint64)
    assert "100 of the 100" in repeated_rows(seen, seen).reason
    assert repeated_rows(seen, seen + 100) is repeated_rows(seen % 8, seen % 8) is None
