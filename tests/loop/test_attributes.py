"""What training changes in a model beside its `state_dict`: counters, temperatures and unsaved buffers."""

import pytest
import torch
from checkpoint.stored import steps_in
from torch import nn

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")


class Annealed(nn.Linear):
    calls = 0

    def __init__(self, how):
        super().__init__(2, 1)
        self.how = how
        self.temperature = 1.0
        self.level = None
        self.register_buffer("mean", torch.ones(2), persistent=False)
        self.register_buffer("table", torch.ones(100_000), persistent=False)
        self.scale = torch.ones(())

    def forward(self, batch):
        match self.how:
            case "number":
                self.temperature *= 0.9
            case "number of the class":
                self.calls += 1
            case "number in place of None":
                self.level = 0.5 * (self.level or 0) + batch.mean().item()
            case "tensor in place of a number":
                self.temperature = self.temperature * batch.mean()
            case "buffer":
                self.mean.lerp_(batch.mean(0), 0.3)
            case "buffer's data":
                self.mean.data.mul_(0.9)
            case "new buffer":
                self.mean = 0.7 * self.mean + 0.3 * batch.mean(0)
            case "large buffer":
                self.table[77_777] *= 0.9
            case "tensor":
                self.scale = self.scale * 0.9
        factor = self.temperature * self.scale * self.table[77_777].item() * (self.level or 1) / (1 + self.calls)
        self.output = super().forward(batch * self.mean * factor)
        return self.output


@pytest.mark.parametrize(
    "how",
    [
        "number",
        "number of the class",
        "number in place of None",
        "tensor in place of a number",
        "buffer",
        "buffer's data",
        "new buffer",
        "large buffer",
        "tensor",
    ],
)
def test_two_restarts_change_nothing(tmp_path, restart, how):
    def script(name, crash=None):
        restart()
        torch.manual_seed(0)
        toy = Toy(nn.Sequential(Annealed(how)), steps=6, checkpoint=tmp_path / name, snapshot_every=1)
        toy.train(crash)
        return toy.model[0].weight.tolist()

    for crash in (2, 4):
        with pytest.raises(Crash):
            script("disturbed", crash)
    assert script("disturbed") == script("calm")


class Averaging(nn.Module):
    """Its two averages begin as one tensor, and its child stores its output."""

    def __init__(self):
        super().__init__()
        self.child = Annealed("number")
        self.fast = self.slow = torch.zeros(2)

    def forward(self, batch):
        if self.training:
            self.fast = 0.5 * self.fast + 0.5 * batch.mean(0)
            self.slow = 0.9 * self.slow + 0.1 * batch.mean(0)
        return self.child(batch + self.fast - self.slow)


@pytest.mark.parametrize(("validated_step", "crashes"), [(0, [5]), (1, [5]), (None, [3, 4])])
def test_a_validation_pass_or_two_faults_in_a_row_change_nothing(tmp_path, restart, validated_step, crashes):
    def script(name, crash=None):
        restart()
        torch.manual_seed(0)
        toy = Toy(Averaging(), steps=6, checkpoint=tmp_path / name, snapshot_every=1)

        @torch.no_grad()
        def validate(index):
            if index == validated_step:
                toy.model.eval()(torch.ones(1, 2))
                toy.model.train()

        toy.train(crash, validate)
        return toy.model.fast.tolist(), toy.model.child.weight.tolist()

    for crash in crashes:
        with pytest.raises(Crash):
            script("disturbed", crash)
    assert script("disturbed") == script("calm")


class DropsOnce:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.count = 0
        self.has_dropped = False
        self.began = None

    def step(self):
        self.count += 1
        if self.count >= 2 and not self.has_dropped:
            self.has_dropped = True
            self.optimizer.param_groups[0]["lr"] *= 0.1


class DecaysLater(DropsOnce):
    def step(self):
        self.count += 1
        if self.count >= 2:
            self.began = self.began or self.count
            self.optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (self.count - self.began)


class HalvesItsBase(DropsOnce):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.base = 0.1
        self.events = []

    def step(self):
        self.count += 1
        if self.count >= 2 and not self.has_dropped:
            self.has_dropped = True
            self.base *= 0.5
            self.events.append(self.count)
        self.optimizer.param_groups[0]["lr"] = self.base


class MakesATable(DropsOnce):
    def step(self):
        if not self.has_dropped:
            self.table = [0.1 / count for count in range(1, 9)]
            self.has_dropped = True
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.table[self.count]


class LeavesItsCountOut(DropsOnce):
    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.count

    def state_dict(self):
        return {"base": 0.1}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("kind", [DropsOnce, DecaysLater, HalvesItsBase, MakesATable, LeavesItsCountOut])
def test_a_schedulers_flags_and_late_numbers_come_back_also_if_it_is_in_the_state(tmp_path, restart, kind):
    def script(name, crash=None):
        restart()
        model = nn.Linear(2, 1)
        scheduler = kind(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        state = {"scheduler": scheduler} if kind is LeavesItsCountOut else {}
        toy = Toy(model, optimizer=optimizer, state=state, steps=6, checkpoint=tmp_path / name, snapshot_every=1)
        toy.train(crash, lambda _: scheduler.step())
        return optimizer.param_groups[0]["lr"]

    for crash in (3, 4):
        with pytest.raises(Crash):
            script("disturbed", crash)
    assert script("disturbed") == script("calm")


def test_a_rate_that_is_set_after_the_load_stays_beside_a_scheduler_in_the_state(tmp_path, restart):
    class Renaming(DropsOnce):
        def state_dict(self):
            return {"step": self.count, "has_dropped": self.has_dropped}

        def load_state_dict(self, state):
            self.count = state["step"]
            self.has_dropped = state["has_dropped"]

    def script(steps, rate=None):
        restart()
        model = nn.Linear(2, 1)
        scheduler = Renaming(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        toy = Toy(model, optimizer=optimizer, state={"scheduler": scheduler}, steps=steps, checkpoint=tmp_path)
        optimizer.param_groups[0]["lr"] = rate or optimizer.param_groups[0]["lr"]
        toy.train(after_step=lambda _: scheduler.step())
        return optimizer.param_groups[0]["lr"]

    script(3)
    assert script(6, rate=0.5) == 0.5


class Cached(nn.Linear):
    def __init__(self, size, base):
        super().__init__(2, 1)
        self.given_size = size
        self.size = None
        self.length = 0
        self.register_buffer("cache", torch.ones(0), persistent=False)
        self.inner = nn.Identity()
        self.inner.size = None
        self.inner.register_buffer("table", torch.full((100_000,), base), persistent=False)

    def forward(self, batch):
        if self.length < len(batch):
            self.length = len(batch)
            self.cache = torch.ones(len(batch), 1)
        self.inner.size = self.inner.size or self.given_size
        self.inner.table.copy_(self.inner.table)  # As DDP's broadcast does.
        return super().forward(batch * self.cache[: len(batch)])


def test_caches_and_what_a_process_sets_up_are_made_anew(tmp_path, restart):
    Toy(Cached(size=2, base=1.0), checkpoint=tmp_path, snapshot_every=1).train()
    restart()
    toy = Toy(Cached(size=3, base=5.0), checkpoint=tmp_path, steps=5)
    assert toy.train() == [3, 4] and steps_in(tmp_path)[-1] == 5
    assert toy.model.inner.size == 3 and toy.model.inner.table.eq(5).all()


class SetsItselfUp(nn.Linear):
    """Each `how` would go wrong if a number came back alone."""

    def __init__(self, how):
        super().__init__(2, 1)
        self.how = how
        self.length = 0
        self.scale = 1.0
        self.is_ready = False
        self.middle = None
        self.tables = {"scale": torch.zeros(1)}
        self.child = nn.Identity()
        self.child.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, batch):
        if self.how == "flag" and not self.is_ready:
            self.scale = self.scale / 2
            self.is_ready = True
        if self.how == "dict" and not self.length:
            self.length = 1
            self.tables["scale"] = torch.ones(1)
        if self.how == "numbers" and not self.length:
            self.length = 2
            self.middle = 1
        if self.how == "hook":
            if not self.length:
                self.weight.register_hook(lambda gradient: gradient / 10)
            self.length += 1
        if self.how == "child" and not self.length:
            self.length = 1
            self.child.table = torch.ones(1)
        return super().forward(
            batch * (self.scale + (self.middle or 0) + self.tables["scale"] + self.child.table.sum())
        )


@pytest.mark.parametrize("how", ["flag", "dict", "numbers", "hook", "child"])
def test_a_set_up_runs_again_from_its_beginning(tmp_path, restart, how):
    def script(name, crash=None):
        restart()
        torch.manual_seed(0)
        toy = Toy(SetsItselfUp(how), steps=4, checkpoint=tmp_path / name, snapshot_every=1)
        toy.train(crash)
        return toy.model.weight.tolist()

    with pytest.raises(Crash):
        script("disturbed", crash=2)
    assert script("disturbed") == script("calm")


def launched(folder):
    def case(name, steps):
        return {"run": "count_calls", "checkpoint": folder / f"calls {name}", "steps": steps}

    return {
        3: {"first": case("resized", 2), "same size": case("same", 2), "same size again": case("same", 3)},
        2: {"resized": case("resized", 3)},
    }


def test_each_rank_gets_its_own_back_and_at_another_size_the_first_ranks(results):
    assert [it["calls"] for it in results[3]["first"]] == [2, 4, 6]
    assert [it["calls"] for it in results[3]["same size again"]] == [3, 6, 9]
    assert [it["calls"] for it in results[2]["resized"]] == [3, 4]
