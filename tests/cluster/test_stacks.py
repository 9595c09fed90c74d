"""Batches that are one stack, whose parts several workers prepare and finish."""

import os

import pytest

from pipeline.cluster.batches import Batches, BatchResult, Queue
from pipeline.cluster.jobs import Step
from tests.cluster.support import cpu, eventually


def run(workers, count, /, joint=lambda parts: parts, last=lambda part: part, **options):
    """Each item's result: itself, and the size of the stack that it was in."""

    def together(parts):
        return [[(item, sum(map(len, parts))) for item in part] for part in joint(parts)]

    def steps(items, _):
        return [
            cpu(list, items),
            Step("together", "TRAIN", "CPU", together, is_joint=True),
            cpu(lambda part: BatchResult(last(part))),
        ]

    batches = Batches(workers, print)
    batches.add(Queue(iter(range(count)), steps, count, is_stacked=True, parts=lambda _: 3, **options))
    return dict(pair for _, finished, _ in batches.run() for pair in finished)


@pytest.mark.parametrize(("largest", "trainers", "size"), [(100, 1, 24), (100, 2, 12), (10, 1, 8), (10, 2, 6)])
def test_stacks_are_few_and_equal_and_each_item_gets_its_own_result(workers, largest, trainers, size):
    assert run(workers, 24, largest=largest, workers=trainers) == {item: (item, size) for item in range(24)}
    # No part stays behind: each worker keeps at most its anchor for the step's name.
    assert eventually(lambda: sum(key.startswith("together") for key in workers.client.who_has()) <= 2)


@pytest.mark.parametrize("step", ["joint", "last"])
def test_a_lost_stack_is_run_again_in_halves(workers, tmp_path, step):
    def die_once(value):
        try:
            (tmp_path / "died").mkdir()
        except FileExistsError:
            return value
        os._exit(1)

    assert run(workers, 24, largest=100, **{step: die_once}) == {item: (item, 12) for item in range(24)}
