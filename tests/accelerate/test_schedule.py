from itertools import accumulate

import pytest
from flexor.accelerate._pipeline import order


@pytest.mark.parametrize("micro_batches", [1, 2, 3, 8])
@pytest.mark.parametrize("later_stages", [0, 1, 3])
def test_a_stage_does_every_pass_in_order_and_holds_one_micro_batch_for_each_stage_from_it_on(
    micro_batches, later_stages
):
    passes = list(order(micro_batches, later_stages))
    for direction in (True, False):
        assert [place for is_forward, place in passes if is_forward == direction] == list(range(micro_batches))
    held = list(accumulate(1 if is_forward else -1 for is_forward, _ in passes))
    assert (min(held), max(held)) == (0, min(micro_batches, later_stages + 1))
