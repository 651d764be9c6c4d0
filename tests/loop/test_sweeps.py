"""Scripts that skip their finished trials after a restart, where trials have the same data and learning rate."""

import contextlib
import dataclasses
import datetime
import gc
import itertools
import time
import uuid

import optuna
import pytest
import torch
from torch import nn

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")

VALUES = (0.0, 0.3, 0.6)


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path / "job"))
    monkeypatch.setenv("FLEXOR_JOB_UID", "a job")


@dataclasses.dataclass(slots=True)
class Config:
    name: str
    out: str = ""


class Sweep:
    """Its results outlive a restart, as files would. The trial `crashes_in` ends in `crash_at`, once."""

    def __init__(self, differs_in, crashes_in=None, crash_at=None):
        self.differs_in = differs_in
        self.crashes_in = crashes_in
        self.crash_at = crash_at
        self.results = {}
        self.steps = {}

    def trial(self, value):
        torch.manual_seed(int(10 * value) if self.differs_in == "seed" else 0)
        dropout = nn.Dropout(value if self.differs_in == "dropout" else 0.1)
        toy = Toy(nn.Sequential(nn.Linear(2, 8), dropout, nn.Linear(8, 1)), snapshot_every=1)
        target = value if self.differs_in == "loss" else 0
        toy.loss_of = lambda model, batch: (model(batch) - target).square().mean()
        crash = self.crash_at if value == self.crashes_in else None
        self.crashes_in = None if value == self.crashes_in else self.crashes_in
        self.steps[value] = toy.train(crash)
        self.results[value] = toy.model[0].weight.tolist()

    def with_continue(self, values=VALUES):
        for value in values:
            if value in self.results:
                continue
            self.trial(value)

    def with_a_list_to_do(self):
        for _place, settings in enumerate([{"value": it} for it in VALUES if it not in self.results]):
            self.trial(settings["value"])

    def with_a_row_of_results(self):
        for settings in [{"value": it} for it in VALUES if it not in self.results]:
            row = {}
            row["value"] = settings["value"]
            settings["value"] = float(settings["value"])
            self.trial(row["value"])

    def with_long_words(self):
        losses = dict(zip(["cross_entropy", "label_smoothing", "focal_loss_v2"], VALUES, strict=True))
        for settings in [{"loss": name} for name, it in losses.items() if it not in self.results]:
            self.trial(losses[settings["loss"]])

    def with_milestones(self):
        schedules = dict(zip(["30-60-90", "20-40-80", "10-20-30"], VALUES, strict=True))
        for milestones in [name for name, it in schedules.items() if it not in self.results]:
            self.trial(schedules[milestones])

    def with_dataclasses(self):
        names = dict(zip(["baseline", "absolute", "huber_loss"], VALUES, strict=True))
        out = f"runs/10-00-0{len(self.results)}"
        for config in [Config(name.upper(), out) for name, it in names.items() if it not in self.results]:
            config.name = config.name.lower()
            self.trial(names[config.name])

    def with_a_field_that_is_set_late(self):
        for settings in [{} for it in VALUES if it not in self.results]:
            settings["began"] = time.time()
            settings["value"] = VALUES[len(self.results)]
            self.trial(settings["value"])

    def with_a_comprehension(self):
        return [self.trial(value) for value in VALUES if value not in self.results]

    def with_while(self):
        while len(self.results) < len(VALUES):
            self.trial(VALUES[len(self.results)])


@pytest.fixture
def undisturbed(tmp_path, monkeypatch, restart):
    def results(differs_in):
        restart()
        monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path / "undisturbed"))
        (sweep := Sweep(differs_in)).with_continue()
        assert len(set(map(str, sweep.results.values()))) == len(VALUES)
        return sweep.results

    return results


@pytest.mark.parametrize(
    ("form", "differs_in", "crash_at"),
    [
        *itertools.product(["with_continue", "with_a_list_to_do", "with_a_comprehension"], ["loss"], [0, 2]),
        *itertools.product(["with_a_row_of_results", "with_long_words", "with_dataclasses"], ["loss"], [0, 2]),
        ("with_milestones", "loss", 2),
        ("with_a_field_that_is_set_late", "loss", 2),
        ("with_while", "dropout", 0),
        ("with_while", "dropout", 2),
        ("with_while", "seed", 2),
    ],
)
def test_each_trial_has_its_own_result(restart, undisturbed, form, differs_in, crash_at):
    sweep = Sweep(differs_in, crashes_in=0.3, crash_at=crash_at)
    with pytest.raises(Crash):
        getattr(sweep, form)()
    restart()
    getattr(sweep, form)()
    assert sweep.steps[0.3] == [0, 1, 2][crash_at:]
    assert sweep.results == undisturbed(differs_in)


def test_a_trial_that_was_given_up_is_passed_over(restart, undisturbed):
    sweep = Sweep("loss", crash_at=2)

    def script(values):
        for value in values:
            sweep.crashes_in = None if value in sweep.results else value
            with contextlib.suppress(Crash):
                sweep.trial(value)
            sweep.results.setdefault(value, None)

    script([0.0, 0.3])
    restart()
    script([0.3])
    assert sweep.steps == {0.3: [2]} and sweep.results[0.3] == undisturbed("loss")[0.3]


def test_a_new_model_in_another_try_resumes_the_first_try():
    for saves_memory in (False, True):
        try:
            steps = Toy(snapshot_every=1).train(crash=None if saves_memory else 2)
        except Crash:
            continue
        break
    assert steps == [2]


def test_a_random_name_or_a_time_in_each_trials_settings_makes_no_new_trial(restart):
    def script(host):
        restart()
        taken = []
        for settings in [{"value": it, "name": uuid.uuid4().hex, "port": None, "host": host} for it in VALUES]:
            settings["began"] = time.time()
            settings["process"] = uuid.uuid4().int
            settings["port"] = settings["port"] or uuid.uuid4().int
            taken.append(Toy().train())
        return taken

    assert [script(f"train-worker-{attempt}") for attempt in range(2)] == [[[0, 1, 2]] * 3, [[]] * 3]


def test_optunas_trials_stay_apart_when_one_is_pruned_and_one_is_interrupted(restart, undisturbed):
    sweep = Sweep("loss", crash_at=2)
    study = optuna.create_study()

    def objective(trial):
        value = trial.suggest_float("value", 0, 1)
        sweep.crashes_in = value if trial.number in (1, 2) else None
        try:
            sweep.trial(value)
        except Crash as error:
            raise optuna.TrialPruned() if trial.number == 1 else error from None
        return 0

    for value in (0.0, 0.9, 0.3, 0.3, 0.6):
        study.enqueue_trial({"value": value})
    with pytest.raises(Crash):
        study.optimize(objective, n_trials=5)
    restart()
    study.optimize(objective, n_trials=2)
    assert sweep.steps == {0.0: [0, 1, 2], 0.6: [0, 1, 2], 0.3: [2]}
    assert sweep.results == undisturbed("loss")


def test_a_new_job_resumes_the_trial_that_was_under_way(monkeypatch, restart, undisturbed):
    sweep = Sweep("loss", crashes_in=0.3, crash_at=2)
    with pytest.raises(Crash):
        sweep.with_continue()
    restart()
    monkeypatch.setenv("FLEXOR_JOB_UID", "another job")
    sweep.with_continue()
    assert sweep.steps[0.3] == [2] and sweep.results == undisturbed("loss")


@pytest.mark.parametrize(("differs_in", "cause"), [("loss", "the variable `value`"), ("dropout", "the model's `1.p`")])
def test_a_new_job_with_further_trials_is_refused_an_earlier_ones_result(monkeypatch, restart, differs_in, cause):
    (sweep := Sweep(differs_in)).with_continue(VALUES[:1])
    restart()
    monkeypatch.setenv("FLEXOR_JOB_UID", "another job")
    with pytest.raises(ValueError, match=f"{cause}.* no step of its own"):
        sweep.with_continue()


def test_an_unseeded_sweep_that_skips_nothing_trains_nothing_again(restart):
    def script(steps):
        for _trial in range(3):
            torch.seed()
            steps.append(Toy(nn.Linear(2, 1)).train())

    script(first := [])
    restart()
    script(second := [])
    assert (first, second) == ([[0, 1, 2]] * 3, [[]] * 3)


def test_a_look_at_the_scripts_variables_keeps_no_model_alive():
    models = torch.utils.weak.WeakIdKeyDictionary()
    for _trial in range(1):
        model = nn.Linear(2, 1)
        models[model] = True
        Toy(model).train()
        del model
        gc.collect()
        assert not models


def test_a_path_with_the_time_in_it_resumes_the_jobs_earlier_one(tmp_path, monkeypatch, restart):
    def script(number, crash=None):
        restart()
        monkeypatch.setenv("FLEXOR_ROUND", str(number))
        first = Toy(checkpoint=tmp_path / time.strftime(f"[a] %Y-%m-%d_10-0{number}-59") / "state", snapshot_every=1)
        return first.train(), first.again(steps=6).train(crash)

    taken = []
    for attempt in (1, 2, 3):
        monkeypatch.setenv("FLEXOR_JOB_UID", "an earlier job" if attempt == 1 else "a job")
        with contextlib.suppress(Crash):
            taken.append(script(attempt, crash=5 if attempt == 2 else None))
    assert taken == [([0, 1, 2], [3, 4, 5]), ([], [5])]


@pytest.mark.parametrize(
    "form", ["%Y%m%d_%H%M%S_%f", "%Y%m%d%H%M%S%f", "%Y.%m.%d.%H.%M.%S", "%Y-%m-%d_%H", "%Y_%m_%d__%H_%M"]
)
def test_a_path_with_the_time_resumes_in_any_form_and_from_a_trials_settings(tmp_path, monkeypatch, restart, form):
    def script(number, crash=None):
        restart()
        monkeypatch.setenv("FLEXOR_ROUND", str(number))
        now = datetime.datetime.now().replace(hour=number)
        for settings in [{"value": 1, "out": tmp_path / now.strftime(form)}]:
            return Toy(checkpoint=settings["out"], snapshot_every=1).train(crash)

    taken = []
    for attempt in (1, 2):
        with contextlib.suppress(Crash):
            taken.append(script(attempt, crash=2 if attempt == 1 else None))
    assert taken == [[2]]


def test_trials_with_the_time_in_their_paths_stay_apart(tmp_path, monkeypatch, restart):
    def script(number, values):
        restart()
        monkeypatch.setenv("FLEXOR_ROUND", str(number))
        return [Toy(checkpoint=tmp_path / f"{time.time() // 100:.0f}{number}{value}").train() for value in values]

    taken = [script(attempt, [attempt, attempt + 1]) for attempt in (1, 2)]
    assert taken == [[[0, 1, 2], [0, 1, 2]], [[], [0, 1, 2]]]


@pytest.mark.parametrize("differs_in", ["the date of its data", "the call of torchrun"])
def test_a_run_with_a_time_in_its_path_does_not_take_an_earlier_ones_result(tmp_path, monkeypatch, restart, differs_in):
    monkeypatch.setenv("FLEXOR_ROUND", "2")
    for attempt in (1, 2):
        restart()
        is_of_data = differs_in == "the date of its data"
        monkeypatch.setenv("FLEXOR_LAUNCH", "1" if is_of_data else str(attempt))
        name = f"2020-03-0{attempt}" if is_of_data else time.strftime(f"%Y%m%d-10000{attempt}")
        assert Toy(checkpoint=tmp_path / name).train() == [0, 1, 2]
