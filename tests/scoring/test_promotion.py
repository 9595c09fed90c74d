import pytest

from pipeline.scoring.comparisons import SkillScore
from pipeline.scoring.promotion import Evidence, judge


@pytest.mark.parametrize(("share", "gets_in"), [(0.2, False), (0.7, True)])
def test_in_a_spoiled_table_a_group_must_keep_half_of_its_lead(share, gets_in):
    known = {"before": SkillScore(0.8, 0.5, 1e-9, 90), "was_ahead": True, "is_mostly_unseen": True}
    scrambled = {str(number): Evidence(SkillScore(-0.05, 0.05, 0.8, 90), **known) for number in range(9)}
    ruling = judge(scrambled | {"lucky": Evidence(SkillScore(share, 0.03, 1e-6, 90), **known)}, 10)
    assert "spoiled" in ruling.alarm
    assert [by for by, each in ruling.groups.items() if each.promote] == ["lucky"] * gets_in
