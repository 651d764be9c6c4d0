import collections
import dataclasses
import multiprocessing
import random

import numpy
import pytest
import torch
from flexor.runtime.data import Plan, move
from flexor.runtime.seeding import Permutation

from .toy import Toy


def samples_of(toy):
    steps = []
    for step in toy.loop:
        step.run(toy.loss_of)
        steps.append((step.epoch, step.samples))
    return steps


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 1000, 4097])
def test_a_permutation_has_each_index_once(length):
    order = Permutation(length, 0)
    assert sorted(order[index] for index in range(length)) == list(range(length))


def test_any_sample_is_as_likely_as_any_other_at_each_place():
    orders = [Permutation(10, seed) for seed in range(3000)]
    counts = collections.Counter((place, order[place]) for order in orders for place in range(10))
    assert len(counts) == 100 and all(230 < count < 370 for count in counts.values())


def test_the_order_that_checkpoints_rely_on_stays_as_it_is():
    plan = Plan(dataset_length=10**12, global_batch=4, micro_batch=2, seed=0, shuffle=True, drop_last=False)
    [micro_batch] = plan.share(step=10**11, rank=1, size=2)
    assert micro_batch.samples == (830374077488, 853901680544)


def test_each_epoch_and_each_seed_has_an_order_of_its_own():
    first, second = (samples_of(Toy(steps=None, epochs=2, global_batch=10, seed=seed)) for seed in (0, 1))
    assert len({tuple(samples) for _, samples in first + second}) == 4


def test_an_epochs_remainder_is_a_shorter_step_or_is_dropped():
    whole = [(0, [0, 1, 2, 3]), (0, [4, 5, 6, 7])]
    assert samples_of(Toy(steps=None, epochs=1, shuffle=False)) == [*whole, (0, [8, 9])]
    assert samples_of(Toy(shuffle=False, drop_last=True)) == [*whole, (1, [0, 1, 2, 3])]


def test_no_two_parts_of_a_run_share_random_numbers():
    draws = []

    def draw():
        draws.extend([random.random(), numpy.random.rand(), torch.rand((), dtype=torch.float64).item()])

    toy = Toy(collate_fn=lambda samples: (draw(), torch.stack(samples))[1])
    for step in toy.loop:
        draw()
        step.run(lambda model, batch: (draw(), toy.loss_of(model, batch))[1])
        draw()
    assert len(set(draws)) == len(draws) == 3 * (2 * 3 + 2 * 5)


def test_a_data_set_that_fetches_in_bulk_is_asked_to():
    class Bulk(list):
        def __getitems__(self, indices):
            asked.append(indices)
            return [torch.ones(2)] * len(indices)

    asked = []
    Toy(dataset=Bulk(range(4)), shuffle=False, steps=1).train()
    assert asked == [[0, 1], [2, 3]]


def test_what_a_script_changes_in_its_data_set_reaches_the_loader_workers():
    class Curriculum:
        epoch = 0  # Of the class, where only new workers find it.
        level = 0

        def __getitem__(self, index):
            return torch.tensor([self.epoch, self.level], dtype=torch.float32)

    inner = Curriculum()
    seen = []
    toy = Toy(dataset=torch.utils.data.Subset(inner, range(12)), workers=1, steps=5)
    for step in toy.loop:
        Curriculum.epoch = step.epoch
        inner.level = int(step.index > 0)
        step.run(lambda model, batch: (seen.append(batch[0].tolist()), toy.loss_of(model, batch))[1])
    assert seen[::2] == seen[1::2] == [[0, 0], [0, 1], [0, 1], [1, 1], [1, 1]]


def test_an_attribute_that_starts_the_workers_again_at_every_step_is_named_once(recwarn):
    class Script:
        def collate(self, samples):
            return torch.stack(samples)

    script = Script()
    toy = Toy(dataset=torch.ones(24, 2), collate_fn=script.collate, workers=1, steps=6)
    for step in toy.loop:
        script.step = step.index
        toy.take(step)
    assert sum("`collate_fn.__self__.step`" in str(each.message) for each in recwarn) == 1


def test_breaking_out_ends_the_loader_workers():
    toy = Toy(workers=2, steps=10**9)
    for step in toy.loop:
        step.run(toy.loss_of)
        assert len(multiprocessing.active_children()) == 2
        break
    assert not multiprocessing.active_children()


def test_tensors_are_moved_inside_any_container():
    pair = collections.namedtuple("Pair", "x name")
    box = dataclasses.make_dataclass("Box", ["x"], frozen=True)
    x = torch.ones(1)
    batch = move({"list": [x, (x,)], "pair": pair(x, "a"), "box": box(x)}, torch.device("meta"))
    assert all(each.is_meta for each in (batch["list"][0], batch["list"][1][0], batch["pair"].x, batch["box"].x))
    assert batch["pair"].name == "a"
