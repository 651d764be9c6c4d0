"""Several loops in one script, and what a script leaves out of a loop's state."""

import copy
import os
import sys

import pytest
import torch
from checkpoint.stored import steps_in
from torch.optim import lr_scheduler

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path))
    monkeypatch.setenv("FLEXOR_JOB_UID", "a job")


def test_each_fold_trains_and_a_restart_in_the_second_resumes_the_second(tmp_path, monkeypatch, restart):
    def script(crash=None):
        folds = []
        for fold in range(3):
            toy = Toy(dataset=torch.full((10, 2), fold + 1.0) / 4, snapshot_every=1)
            folds.append((toy.train(crash if fold == 1 else None), toy.model.weight.tolist(), torch.rand(()).item()))
        return folds

    with pytest.raises(Crash):
        script(crash=2)
    restart()
    resumed = script()
    assert [steps for steps, *_ in resumed] == [[], [2], [0, 1, 2]]
    assert steps_in(tmp_path)[-1] == steps_in(tmp_path / "run-3")[-1] == 3
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path / "undisturbed"))
    assert [rest for _, *rest in script()] == [rest for _, *rest in resumed]


def test_each_call_of_torchrun_in_a_command_has_a_run_of_its_own_unless_it_trains_on(tmp_path, monkeypatch, restart):
    def call(number, steps=3, crash=None):
        restart()
        monkeypatch.setenv("FLEXOR_LAUNCH", str(number))
        return Toy(steps=steps, snapshot_every=1).train(crash)

    assert call(1) == [0, 1, 2] and call(2, steps=4) == [3]
    assert call(3) == [0, 1, 2]
    with pytest.raises(Crash):
        call(4, crash=2)
    assert call(5) == [2], "an edit of the command may move a call that is under way"
    assert [steps_in(tmp_path / name)[-1] for name in ("", "run-2", "run-3")] == [4, 3, 3]


@pytest.mark.parametrize("scaler", [None, torch.amp.GradScaler("cpu", init_scale=1.0)])
def test_a_script_that_skips_its_finished_folds_after_a_restart_resumes_the_right_one(restart, scaler):
    def fold(number):
        kept = [index for index in range(12) if index // 2 != number]
        return Toy(dataset=torch.utils.data.Subset(torch.ones(12, 2), kept), snapshot_every=1, scaler=scaler)

    fold(0).train()
    with pytest.raises(Crash):
        fold(1).train(crash=2)
    restart()
    assert [fold(1).train(), fold(2).train()] == [[2], [0, 1, 2]]
    restart()
    assert [fold(0).train(), fold(2).train()] == [[], []]


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def test_a_finished_run_that_may_be_another_is_refused_and_its_path_resumes_it(tmp_path, restart):
    Toy().train()
    restart()
    with pytest.raises(ValueError, match="cannot tell whether"):
        Toy(dataset=torch.ones(10, 2))
    restart()
    assert Toy(dataset=torch.ones(10, 2), checkpoint=tmp_path).train() == []


def test_an_unfinished_run_is_never_passed_over(restart):
    Toy().train()
    with pytest.raises(Crash):
        Toy(seed=1, snapshot_every=1).train(crash=2)
    restart()
    with pytest.raises(ValueError, match="cannot tell whether"):
        Toy(seed=1, dataset=torch.ones(10, 2))
    restart()
    assert [Toy().train(), Toy(seed=1, dataset=torch.ones(10, 2)).train()] == [[], [2]]


def test_a_finished_run_stays_so_with_a_rate_that_follows_the_size_and_files_in_another_order(monkeypatch, restart):
    def script(size, files):
        monkeypatch.setenv("WORLD_SIZE", str(size))
        monkeypatch.setattr("flexor.loop._loop._check_ranks_agree", lambda *_: None)
        model = torch.nn.Linear(2, 1)
        optimizer = sgd(model, 0.01 * size)
        return Toy(model, optimizer=optimizer, dataset=files, collate_fn=lambda _: torch.ones(2, 2)).train()

    files = [f"{number}.png" for number in range(100)]
    assert script(2, files) == [0, 1, 2]
    restart()
    assert script(3, files[7:] + files[:7]) == []


@pytest.mark.parametrize("is_named", [False, True])
def test_a_stage_with_a_new_optimizer_is_a_run_of_its_own(tmp_path, monkeypatch, restart, is_named):
    def script(crash=None, **options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        head = Toy(model, optimizer=sgd(model[1]), **options)
        head.train()
        model[1].weight.data[0, 0] = 0
        whole = Toy(model, optimizer=sgd(model), steps=6, snapshot_every=1, **options)
        return whole.train(crash), model[1].weight.tolist()

    options = {"checkpoint": tmp_path / "named"} if is_named else {}
    with pytest.raises(Crash):
        script(5, **options)
    restart()
    steps, weights = script(**options)
    monkeypatch.delenv("FLEXOR_CHECKPOINT_PATH")
    assert steps == [5] and script() == ([0, 1, 2, 3, 4, 5], weights)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_loop_with_more_steps_continues_the_first_with_what_the_script_did_between(
    tmp_path, monkeypatch, restart, is_named
):
    options = {"checkpoint": tmp_path} if is_named else {}

    def script(crash=None):
        model = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        optimizer = torch.optim.SGD([model.weight], lr=0.1, momentum=0.9)
        toy = Toy(model, optimizer=optimizer, snapshot_every=1, **options)
        first = toy.train()
        teacher = copy.deepcopy(model)
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.add_param_group({"params": [model.bias]})
        second = toy.again(steps=6).train(crash)
        rate = optimizer.param_groups[0]["lr"]
        return first, second, model.weight.tolist(), rate, teacher.weight.tolist(), torch.rand(()).item()

    for attempt in range(2):
        with pytest.raises(Crash):
            script(crash=3 + 2 * attempt)
        restart()
    resumed = script()
    assert (steps_in(tmp_path)[-1], steps_in(tmp_path / "run-2")[-1]) == (3, 6)
    monkeypatch.delenv("FLEXOR_CHECKPOINT_PATH")
    options.clear()
    undisturbed = script()
    assert (resumed[:2], undisturbed[:2]) == (([], [5]), ([0, 1, 2], [3, 4, 5]))
    assert resumed[2:] == undisturbed[2:] and resumed[3] == 0.05


def test_a_later_stage_starts_again_when_the_one_that_it_builds_on_has_gone_on(restart):
    def script(steps):
        toy = Toy(steps=steps)
        return toy.train(), toy.again(dataset=torch.ones(8, 2), steps=2).train()

    assert script(2) == ([0, 1], [0, 1])
    restart()
    assert script(2) == ([], [])
    restart()
    assert script(3) == ([2], [0, 1])


def test_resume_from_goes_back_in_the_first_run_and_later_ones_follow_its_new_result(monkeypatch, restart):
    Toy(steps=2).train()
    restart()
    assert (Toy(steps=4).train(), Toy(seed=1).train()) == ([2, 3], [0, 1, 2])
    monkeypatch.setenv("FLEXOR_RESUME_FROM", "2")
    restart()
    assert (Toy().train(), Toy(seed=1).train()) == ([2], [0, 1, 2])
    restart()
    assert (Toy().train(), Toy(seed=1).train()) == ([], [])


def test_a_loop_that_is_made_again_after_an_error_or_before_it_ran_keeps_its_path(tmp_path):
    toy = Toy(snapshot_every=1).again()
    with pytest.raises(Crash):
        toy.train(crash=2)
    assert toy.again().train() == [2]
    assert "run-2" not in os.listdir(tmp_path)


def test_a_second_run_is_refused_a_named_path_whose_result_it_would_take(tmp_path):
    Toy(checkpoint=tmp_path / "named").train()
    with pytest.raises(ValueError, match="already finished another run"):
        Toy(checkpoint=tmp_path / "named", dataset=torch.ones(10, 2)).train()


def test_only_an_interactive_session_may_run_the_same_code_again_on_a_named_path(tmp_path, monkeypatch):
    monkeypatch.delenv("FLEXOR_JOB_UID")
    Toy(checkpoint=tmp_path).train()
    with pytest.raises(ValueError, match="already finished another run"):
        Toy(checkpoint=tmp_path).train()
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert [Toy(checkpoint=tmp_path / "cell").train() for _ in range(2)] == [[0, 1, 2], []]


def test_in_a_job_a_new_model_may_not_train_on_from_another_runs_named_path(tmp_path):
    Toy(checkpoint=tmp_path).train()
    with pytest.raises(ValueError, match="already finished another run"):
        Toy(checkpoint=tmp_path, steps=6).train()


class Decay:
    def __init__(self, optimizer, size=1):
        self.opt = optimizer
        self.size = size
        self.steps = 0

    def step(self):
        self.steps += 1
        self.opt.param_groups[0]["lr"] = 0.1 / (1 + self.steps)


class Warmup:
    """It has no `step`, and holds a model as a trainer would."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.model = torch.nn.Identity()
        self.updates = 0

    def rate(self):
        return 0.01 * self.updates

    def __call__(self):
        self.updates += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate()


class Wrapper(Decay):
    def state_dict(self):
        return self.opt.state_dict()

    def load_state_dict(self, state):
        self.opt.load_state_dict(state)


class Detached:
    updates = 0

    def __call__(self, optimizer):
        self.updates += 1
        optimizer.param_groups[0]["lr"] = 0.01 * self.updates


SCHEDULERS = {
    "with the optimizer's state_dict": Wrapper,
    "that holds no optimizer": lambda _: Detached(),
    "the script's own": Decay,
    "with no step": Warmup,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.LinearLR(optimizer, 1, 0.1)], [2]
    ),
}


@pytest.mark.parametrize(("kind", "is_added"), [*((kind, False) for kind in SCHEDULERS), ("cosine", True)])
def test_a_scheduler_that_is_not_in_the_state_when_the_loop_is_made_resumes(restart, kind, is_added):
    def script(rates, crash=None):
        toy = Toy(steps=6, snapshot_every=1, state=(state := {}))
        scheduler = SCHEDULERS[kind](toy.optimizer)
        if is_added:
            state["scheduler"] = scheduler
        for step in toy.loop:
            if step.index == crash:
                raise Crash
            toy.take(step)
            rates.append(toy.optimizer.param_groups[0]["lr"])
            getattr(scheduler, "step", scheduler)(*[toy.optimizer] * isinstance(scheduler, Detached))
            state["rates"] = state.get("rates", 0) + 1
        return state["rates"]

    with pytest.raises(Crash):
        script(rates := [], crash=3)
    restart()
    assert script(rates) == script(undisturbed := []) == 6
    assert rates == undisturbed and len(set(rates)) > 4


def test_a_schedulers_configuration_is_not_restored(restart):
    for size in (2, 3):
        toy = Toy(steps=size)
        scheduler = Decay(toy.optimizer, size)
        for step in toy.loop:
            toy.take(step)
            scheduler.step()
        assert scheduler.steps == scheduler.size == size
        restart()


def test_a_scheduler_that_the_script_starts_at_the_resumed_step_counts_each_step_once(restart):
    class Linear:
        def __init__(self, optimizer, start):
            self.optimizer = optimizer
            self.start = start
            self.steps = 0

        def step(self):
            self.steps += 1
            self.optimizer.param_groups[0]["lr"] = (self.start + self.steps) / 100

    for steps in (2, 4, 6):
        toy = Toy(steps=steps)
        scheduler = Linear(toy.optimizer, toy.loop.finished_steps)
        toy.train(after_step=lambda _, scheduler=scheduler: scheduler.step())
        assert toy.optimizer.param_groups[0]["lr"] == steps / 100
        restart()


def test_plain_schedulers_of_one_class_each_get_their_own_count(restart):
    for steps in (2, 4):
        toy = Toy(steps=steps)
        pair = Decay(toy.optimizer, size=1), Decay(toy.optimizer, size=2)
        toy.train(after_step=lambda _, pair=pair: [pair[0].step(), pair[1].step(), pair[1].step()])
        assert [each.steps for each in pair] == [steps, 2 * steps]
        restart()


def test_an_object_that_only_reads_the_rate_is_no_scheduler(restart):
    class Logger:
        def __init__(self, optimizer):
            self.optimizer = optimizer
            self.lines = 0

        def log(self, logs):
            self.lines += 1
            logs["lr"] = self.optimizer.param_groups[0]["lr"]

    for steps in (2, 3):
        toy = Toy(steps=steps)
        logger = Logger(toy.optimizer)
        taken = toy.train(after_step=lambda _, logger=logger: logger.log({}))
        assert logger.lines == len(taken)
        restart()


def test_each_loop_may_have_a_scheduler_of_the_same_class():
    toy = Toy()
    for steps in (3, 6):
        scheduler = SCHEDULERS["cosine"](toy.optimizer)
        for step in toy.again(steps=steps).loop:
            toy.take(step)
            scheduler.step()
        assert scheduler.last_epoch == 3


def test_an_optimizer_that_is_added_to_the_state_before_iterating_resumes(restart):
    def script(crash=None):
        toy = Toy(steps=4, snapshot_every=1, state=(state := {}))
        state["second"] = second = torch.optim.Adam(toy.model.parameters())
        for step in toy.loop:
            if step.index == crash:
                raise Crash
            toy.take(step)
            second.step()
        return toy.model.weight.tolist(), second.state[toy.model.weight]["step"]

    with pytest.raises(Crash):
        script(crash=2)
    restart()
    assert script() == script()


def test_a_scheduler_that_is_made_during_training_is_refused():
    toy = Toy()
    with pytest.raises(RuntimeError, match="a scheduler was made in step 0"):
        for step in toy.loop:
            _scheduler = SCHEDULERS["cosine"](toy.optimizer)
            toy.take(step)


def test_a_second_optimizer_is_refused_unless_it_is_in_the_state():
    def script(is_in_state):
        second = torch.optim.Adam((model := torch.nn.Linear(2, 1)).parameters())
        toy = Toy(model, state={"others": [second]} if is_in_state else {})
        for step in toy.loop:
            toy.take(step)
            second.step()

    script(is_in_state=True)
    with pytest.raises(RuntimeError, match="of the class Adam, trains the model"):
        script(is_in_state=False)
