"""`flexor.make_elastic` on a real Trainer."""

import collections
import functools
import io
import shutil
import types
from pathlib import Path

import flexor
import harness
import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from checkpoint.stored import steps_in
from flexor.trainer._batches import Batches, Shares, plan_for
from flexor.trainer._item_count import WatchedCount, probing
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer, TrainerCallback

from . import trainers
from .trainers import GLOBAL_BATCH, MICRO_BATCH, SAMPLES, At, Crash, make, outcome

HERE = Path(__file__).parent
with_dropout = functools.partial(trainers.gpt, dropout=0.1)
assert_alike = functools.partial(assert_close, rtol=1e-4, atol=1e-5)


def elastic(folder, global_batch=GLOBAL_BATCH, **options):
    return flexor.make_elastic(make(folder, **options), global_batch=global_batch, snapshot_every=1)


def trained(trainer, **options):
    trainer.train(**options)
    return outcome(trainer)


def crash(trainer, step):
    trainer.add_callback(At(step))
    with pytest.raises(Crash):
        trainer.train()


def test_a_job_that_is_killed_and_resized_both_ways_trains_as_if_undisturbed(local, trail, tmp_path, request):
    saved = trail.folder / "saved"
    env = [{"name": "PYTHONPATH", "value": str(harness.SCRIPTS)}]
    spec = {"checkpoint": {"path": str(saved)}}
    job = local(harness.manifest(["python", HERE / "job.py"], replicas=2, pool={"minReplicas": 1}, spec=spec, env=env))
    rounds = [trail.round(2)]

    def go_on_with(size):
        rounds.append(trail.round(size, after=rounds[-1]))
        trail.steps_pass(rounds[-1], 3)

    trail.steps_pass(rounds[0], 4)
    job.scale(3)
    go_on_with(3)
    trail.plant("die", rounds[-1][1]["pod"])
    died_in = trail.wait("die")["step"]
    go_on_with(3)
    job.scale(1)
    go_on_with(1)
    trail.finish()
    assert job.code() == 0

    reached = [max(it["step"] for it in trail.events("step", round=each[0]["round"])) for each in rounds]
    resumed = [trail.events("resumed", round=each[0]["round"])[0]["step"] for each in rounds]
    assert (resumed[1], resumed[3]) == (reached[0], reached[2]), "a planned resize redoes nothing"
    assert died_in - 4 <= resumed[2] < died_in

    # The global batch stays that of the first size. Padding repeats a micro-batch, which a set leaves out.
    global_batch = 2 * 2 * MICRO_BATCH
    steps = {}
    for each in trail.events("step"):
        steps.setdefault(each["step"], set()).update(map(tuple, each["batches"]))
    assert sorted(steps) == list(range(1, reached[-1] + 1))
    for step in range(2, reached[-1] + 1, SAMPLES // global_batch):
        assert sorted(sum([*steps[step - 1], *steps[step]], ())) == list(range(SAMPLES))

    request.getfixturevalue("keeper")  # Only now, or the job's workers would find it.
    stop = At(reached[-1], "should_training_stop")
    options = {"model": with_dropout, "max_steps": 10_000, "warmup_steps": 20, "callbacks": [stop]}
    disturbed = torch.load(trail.folder / "outcome.pt")
    assert_alike(disturbed, trained(elastic(tmp_path, global_batch, **options)))

    assert harness.flexor("checkpoint", "export", saved, tmp_path / "exported").returncode == 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    assert_close(dict(model.state_dict()), disturbed["weights"], rtol=0, atol=0)


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    run = harness.flexor("run", "--nproc-per-node=3", HERE / "losses.py", folder)
    assert run.returncode == 0, run.stderr
    return folder


@pytest.mark.parametrize("name", [*trainers.LOSSES, "fsdp2"])
def test_three_ranks_learn_and_log_what_a_plain_trainer_does_with_whole_batches(on_three_ranks, tmp_path, name):
    whole = {"per_device_train_batch_size": GLOBAL_BATCH, "train_sampling_strategy": "sequential"}
    plain = make(tmp_path, **whole, **trainers.LOSSES.get(name, {}))
    assert_alike(torch.load(on_three_ranks / f"{name}.pt"), trained(plain))


@pytest.mark.usefixtures("keeper")
class TestInOneProcess:
    def test_a_checkpoint_of_fsdp2_on_three_ranks_continues_on_one(self, on_three_ranks, tmp_path):
        shutil.copytree(on_three_ranks / "fsdp2", tmp_path, dirs_exist_ok=True)
        trainer = elastic(tmp_path, train_sampling_strategy="sequential", callbacks=[At(1)])
        assert_alike(trained(trainer)["weights"], torch.load(on_three_ranks / "fsdp2.pt")["weights"])
        assert {float(state["step"]) for state in trainer.optimizer.state.values()} == {7}

    @pytest.mark.parametrize("step", [2, 3, 4, 7])
    def test_a_crash_at_any_place_in_an_epoch_changes_no_bit_and_no_log(self, tmp_path, step):
        options = {"model": with_dropout, "eval_strategy": "epoch", "eval_on_start": True}
        crash(elastic(tmp_path / "a", **options), step)
        resumed = trained(elastic(tmp_path / "a", **options))
        assert_close(resumed, trained(elastic(tmp_path / "b", **options)), rtol=0, atol=0)

    def test_an_epoch_that_a_callback_cut_short_stays_so(self, tmp_path):
        def trainer(name):
            return elastic(tmp_path / name, callbacks=[At(1, "should_epoch_stop")])

        crash(trainer("a"), 3)
        assert_close(trained(trainer("a")), trained(trainer("b")))

    def test_a_data_set_is_told_its_epoch_also_after_a_restart(self, tmp_path):
        epochs = []
        dataset = trainers.Texts()
        dataset.set_epoch = epochs.append
        crash(elastic(tmp_path, dataset=dataset), 5)
        elastic(tmp_path, dataset=dataset).train()
        assert epochs == [0, 1, 1, 2]

    def test_a_finished_run_is_durable_takes_no_more_steps_and_goes_on_with_a_higher_limit(
        self, tmp_path, keeper, restart
    ):
        first = trained(elastic(tmp_path, max_steps=4))
        keeper.lose_memory()
        assert steps_in(tmp_path / "_flexor")[-1] == 4
        restart()
        assert_close(trained(elastic(tmp_path, max_steps=4, callbacks=[At(1)])), first)
        restart()
        assert trained(elastic(tmp_path, max_steps=5, callbacks=[At(4)]))["steps"] == 5

    def test_a_finished_run_is_not_the_result_of_one_with_another_rate(self, tmp_path, restart):
        elastic(tmp_path, max_steps=2).train()
        restart()
        with pytest.raises(ValueError, match=r"learning rate of 0\.01 has finished .* with 0\.02"):
            elastic(tmp_path, max_steps=2, learning_rate=0.02).train()

    def test_early_stopping_keeps_its_count_and_its_verdict_and_the_best_model(self, tmp_path, monkeypatch, restart):
        def trainer():
            strategies = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
            best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
            return elastic(tmp_path, callbacks=[EarlyStoppingCallback(3, 100.0)], **strategies, **best)

        monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
        crash(trainer(), 3)
        with pytest.warns(UserWarning, match="`resume_from_checkpoint` has no effect: Flexor resumes from step 2"):
            assert trained(trainer(), resume_from_checkpoint=True)["steps"] == 4
        restart()
        assert trained(again := trainer())["steps"] == 4
        assert Path(again.state.best_model_checkpoint).is_dir()

    def test_a_run_that_was_stopped_under_flexor_local_goes_on_in_the_next(self, tmp_path, monkeypatch, restart):
        monkeypatch.setenv("FLEXOR_JOB_UID", "local-1")
        assert trained(elastic(tmp_path, callbacks=[At(2, "should_training_stop")]))["steps"] == 2
        restart()
        assert trained(elastic(tmp_path, callbacks=[At(1)]))["steps"] == 2
        restart()
        monkeypatch.setenv("FLEXOR_JOB_UID", "local-2")
        assert trained(elastic(tmp_path, callbacks=[At(1)]))["steps"] == 7

    def test_the_scale_of_fp16_is_resumed(self, tmp_path):
        def trainer():
            made = elastic(tmp_path)
            made.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=1)
            return made

        crash(trainer(), 4)
        (resumed := trainer()).train()
        assert resumed.accelerator.scaler.get_scale() == 2.0**8

    @pytest.mark.parametrize("spoil", [torch.Tensor.add, torch.Tensor.mul], ids=["the loss", "the parameters"])
    def test_a_loss_that_stays_infinite_fails_the_run_and_nothing_is_saved_after_it(self, tmp_path, spoil):
        def overflowing(*arguments, **named):
            loss = trainers.summed_loss(*arguments, **named)
            return spoil(loss, torch.inf) if trainer.state.global_step >= 2 else loss

        trainer = elastic(tmp_path, loss=overflowing, max_steps=100)
        with pytest.raises(FloatingPointError, match="diverged at step 3"):
            trainer.train()
        assert trainer.state.global_step <= 12
        assert flexor.Checkpointer(tmp_path / "_flexor").peek().step == 2

    @pytest.mark.parametrize("skips", [False, True], ids=["the first is run again", "the first is skipped"])
    def test_each_trainer_of_a_job_has_its_own_state(self, tmp_path, monkeypatch, restart, skips):
        def fold(number, *callbacks):
            return elastic(tmp_path / f"fold{number}", learning_rate=0.01 * number, max_steps=3, callbacks=[*callbacks])

        expected = [trained(fold(number))["weights"] for number in (1, 2)]
        monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path / "job"))
        monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
        fold(3).evaluate()
        fold(1).train()
        crash(fold(2), 3)
        restart()
        if not skips:
            assert_close(trained(fold(1, At(1)))["weights"], expected[0], rtol=0, atol=0)
        assert_close(trained(fold(2, At(1)))["weights"], expected[1], rtol=0, atol=0)
        assert steps_in(tmp_path / "job")[-1] == steps_in(tmp_path / "job" / "run-2")[-1] == 3

    def test_the_end_waits_for_storage_however_long_it_fails(self, tmp_path, outage):
        breaker = TrainerCallback()
        breaker.on_step_end = lambda *_, **__: outage(tmp_path / "_flexor")
        elastic(tmp_path, max_steps=1, callbacks=[breaker]).train()
        assert steps_in(tmp_path / "_flexor") == [1]

    def test_trainers_with_one_output_dir_and_other_data_each_train(self, tmp_path):
        texts = list(map(trainers.Texts().__getitem__, range(SAMPLES)))
        first, second = (trained(elastic(tmp_path, dataset=it, max_steps=2)) for it in (texts[:12], texts[12:]))
        assert first["logs"][0]["loss"] != second["logs"][0]["loss"]

    def test_trainers_with_one_output_dir_that_differ_only_in_dropout_each_train(self, tmp_path):
        first, second = (trained(elastic(tmp_path, model=it, max_steps=2)) for it in (trainers.gpt, with_dropout))
        assert first["logs"][0]["loss"] != second["logs"][0]["loss"]

    def test_a_trainer_whose_limit_is_raised_goes_on_and_keeps_its_first_result(self, tmp_path, restart):
        def script(name, *callbacks):
            trainer = elastic(tmp_path / name, max_steps=2, lr_scheduler_type="inverse_sqrt", warmup_steps=1)
            first = trained(trainer)
            trainer.args.max_steps = 5
            for callback in (At(1), *callbacks):
                trainer.add_callback(callback)
            return first["weights"], trained(trainer)["weights"]

        for step in (3, 5):
            with pytest.raises(Crash):
                script("a", At(step))
            restart()
        resumed = script("a")
        assert_close(resumed, script("b"), rtol=0, atol=0)
        whole = elastic(tmp_path / "c", max_steps=5, lr_scheduler_type="inverse_sqrt", warmup_steps=1)
        assert_close(resumed[1], trained(whole)["weights"], rtol=0, atol=0)

    def test_the_probe_for_the_count_runs_once_in_a_run_and_not_when_the_script_has_answered(self, tmp_path):
        def watched(folder):
            trainer = elastic(folder, model=trainers.Heedless, max_steps=2)
            trainer.model.register_forward_pre_hook(
                lambda _, __, named: counts.append(type(named["num_items_in_batch"])), with_kwargs=True
            )
            return trainer

        counts = []
        crash(watched(tmp_path), 2)
        resumed = trained(watched(tmp_path))
        (told := watched(tmp_path / "told")).model_accepts_loss_kwargs = True
        told.train()
        assert counts.count(WatchedCount) == 1
        assert_close(resumed, trained(watched(tmp_path / "undisturbed")), rtol=0, atol=0)

    @pytest.mark.parametrize(("attention", "stance"), [("sdpa", "force_eager"), ("flex_attention", "default")])
    def test_the_probe_leaves_flex_attention_compiled(self, attention, stance):
        model = torch.nn.Linear(1, 1)
        model.config = types.SimpleNamespace(_attn_implementation=attention)
        with probing(model):
            assert torch._dynamo.eval_frame._stance.stance == stance
        with probing(torch.compile(model)):
            assert torch._dynamo.eval_frame._stance.stance == "force_eager"

    def test_the_default_global_batch_is_that_of_the_jobs_full_size(self, tmp_path, monkeypatch):
        sizes = {"pools": [{"pool": "worker", "minimum": 1, "maximum": 5, "processes": [1]}], "unit": 2}
        monkeypatch.setattr("flexor.trainer._progress.round_layout", lambda: {"sizes": sizes})
        trainer = elastic(tmp_path, global_batch=None, max_steps=1)
        trainer.train()
        assert trainer.state.num_input_tokens_seen == 4 * MICRO_BATCH * 8

    def test_the_epoch_reaches_persistent_loader_workers(self, tmp_path):
        class Epochs(trainers.Texts):
            def set_epoch(self, epoch):
                self.epoch = epoch

            def __getitem__(self, index):
                return super().__getitem__(self.epoch)

        seen = []
        workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        trainer = elastic(tmp_path, dataset=Epochs(), max_steps=4, **workers)
        trainer.model.transformer.wte.register_forward_pre_hook(lambda _, ids: seen.append(int(ids[0][0, 0])))
        trainer.train()
        assert seen == [0] * 12 + [1] * 4

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"global_batch": 9}, "global_batch was 10 and is now 9"),
            ({"global_batch": None, "gradient_accumulation_steps": 2}, "global_batch was 10 and is now 6"),
            ({"data_seed": 1}, "seed was 42 and is now 1"),
            ({"dataset": trainers.Texts(23)}, "dataset_length was 24 and is now 23"),
        ],
    )
    def test_the_checkpoint_of_another_run_is_refused(self, tmp_path, change, message):
        crash(elastic(tmp_path), 2)
        with pytest.raises(ValueError, match=message):
            elastic(tmp_path, **change).train()

    def test_the_trainers_own_checkpoint_is_never_passed_over_for_a_start_from_zero(self, tmp_path):
        make(tmp_path, max_steps=1, save_strategy="steps").train()
        with pytest.raises(ValueError, match=r"cannot resume from the Trainer's own .*checkpoint-1"):
            elastic(tmp_path).train(resume_from_checkpoint=True)

    def test_a_training_step_that_cannot_be_weighted_is_refused(self, tmp_path):
        class Direct(Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                (loss := model(**inputs).loss).backward()
                return loss.detach()

        with pytest.raises(RuntimeError, match=r"have it call `self\.accelerator\.backward`"):
            elastic(tmp_path, kind=Direct).train()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(trainers.Texts())


class OwnSampler(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return range(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": Stream()}, "is not an IterableDataset"),
        ({"kind": OwnSampler}, "its own `_get_train_sampler`"),
        ({"train_sampling_strategy": "group_by_length"}, 'make it "random" or "sequential"'),
        ({"accelerator_config": {"split_batches": True}}, "give `global_batch` instead"),
        ({"auto_find_batch_size": True, "ignore_data_skip": True}, "`auto_find_batch_size` .* `ignore_data_skip`"),
        ({"optim": "lomo"}, "changes the weights outside"),
        ({"global_batch": 2}, "lower it to `global_batch`"),
    ],
)
def test_what_would_train_wrongly_is_refused_at_once(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        elastic(tmp_path, **options)


def test_an_assigned_training_step_that_would_go_unweighted_is_refused(tmp_path):
    trainer = make(tmp_path)
    trainer.training_step = functools.partial(Trainer.training_step, trainer)
    with pytest.raises(ValueError, match="`training_step` was assigned"):
        flexor.make_elastic(trainer)


def test_batches_come_on_the_trainers_device(tmp_path, monkeypatch):
    trainer = make(tmp_path, dataloader_pin_memory=False)
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    batches = Batches(trainer, Shares(plan_for(trainer, GLOBAL_BATCH), 0, 1))
    assert next(iter(batches))["input_ids"].is_meta


def test_workers_that_would_each_train_alone_are_refused(tmp_path, monkeypatch):
    trainer = make(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="set `use_cpu=True`"):
        flexor.make_elastic(trainer)


def test_deepspeed_and_fsdp1_are_refused(tmp_path, monkeypatch):
    """Accelerate starts neither on a CPU, so this leaves the marks that it would."""
    trainer = make(tmp_path)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1)
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", plugin, raising=False)
    trainer.is_fsdp_enabled = True
    with pytest.raises(ValueError, match="FSDP1 hides"):
        flexor.make_elastic(trainer)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed keeps"):
        flexor.make_elastic(trainer)


@pytest.mark.usefixtures("keeper")
def test_a_callback_keeps_its_numbers_through_a_restart_and_its_settings_as_the_script_gives_them(tmp_path, restart):
    class Patience(TrainerCallback):
        def __init__(self, patience):
            self.patience = patience
            self.steps = []
            self.is_open = False

        def on_train_begin(self, *_, **__):
            self.best = None
            self.waited = 0

        def on_step_end(self, args, state, control, **_):
            self.is_open = True
            self.best = self.best or 1 / state.global_step
            self.waited = self.waited + 1
            self.steps.append(state.global_step)
            control.should_training_stop = self.waited >= self.patience

    crash(elastic(tmp_path, callbacks=[Patience(9)]), 4)
    for is_open in (True, False):  # The second start finds the run finished.
        restart()
        trainer = elastic(tmp_path, callbacks=[callback := Patience(5)], max_steps=7 if is_open else 5)
        assert trained(trainer)["steps"] == 5
        assert vars(callback) == {"patience": 5, "steps": [1, 2, 3, 4, 5], "best": 1, "waited": 5, "is_open": is_open}


@pytest.mark.usefixtures("keeper")
def test_a_callbacks_containers_and_small_tensors_and_a_models_counter_are_kept(tmp_path, restart):
    class Window(TrainerCallback):
        def __init__(self):
            self.last = collections.deque(maxlen=5)
            self.sums = {"steps": 0}
            self.total = torch.zeros(2)

        def on_step_end(self, args, state, control, model, **_):
            self.last.append(state.global_step)
            self.sums["steps"] += state.global_step
            self.total += 1
            model.temperature /= 2

    def script(callback):
        restart()
        trainer = elastic(tmp_path, callbacks=[callback])
        trainer.model.temperature = 128.0
        return trainer

    crash(script(Window()), 4)
    trainer = script(callback := Window())
    sums = callback.sums
    total = callback.total
    trainer.train()
    assert (list(callback.last), callback.last.maxlen) == ([3, 4, 5, 6, 7], 5)
    assert (sums, total.tolist(), trainer.model.temperature) == ({"steps": 28}, [7, 7], 1)


@pytest.mark.usefixtures("keeper")
@pytest.mark.parametrize("steps", [1, 2])
def test_what_a_model_sets_up_in_its_first_step_is_not_kept_also_if_that_step_is_the_last(tmp_path, restart, steps):
    class SetUp(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.scale = 2.0

    def scale_after(steps, *callbacks):
        restart()
        trainer = elastic(tmp_path, max_steps=steps, callbacks=[*callbacks])
        trainer.model.scale = 1.0
        trainer.train()
        return trainer.model.scale

    assert scale_after(steps, SetUp()) == 2
    assert scale_after(steps + 1) == 1


@pytest.mark.usefixtures("keeper")
def test_a_callback_whose_count_goes_with_other_state_begins_anew(tmp_path, restart):
    class Lazy(TrainerCallback):
        calls = 0
        log = None

        def on_step_end(self, *_, **__):
            self.log = self.log if self.calls else io.StringIO()
            self.calls += self.log.write("x")

    with pytest.warns(UserWarning, match="Lazy changes `log`"):
        crash(elastic(tmp_path, callbacks=[Lazy()]), 4)
        restart()
        assert trained(elastic(tmp_path, callbacks=[callback := Lazy()]))["steps"] == 7
    assert callback.calls == 4


@pytest.mark.usefixtures("keeper")
def test_a_callbacks_average_is_refused_unless_the_model_holds_it(tmp_path, restart):
    class Average(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            self.average.weight.lerp_(model.embedding.weight.detach(), 0.1)

    def script(folder, is_held, crash_at=None):
        restart()
        trainer = elastic(tmp_path / folder, model=trainers.Classifier, callbacks=[callback := Average()], max_steps=12)
        callback.average = torch.nn.EmbeddingBag(32, 32).requires_grad_(False)
        if is_held:
            trainer.model.average = callback.average
        crash(trainer, crash_at) if crash_at else trainer.train()
        return callback.average.weight

    with pytest.raises(RuntimeError, match=r"running average of the weights .* frozen submodule"):
        script("refused", is_held=False)
    script("disturbed", is_held=True, crash_at=9)
    assert torch.equal(script("disturbed", is_held=True), script("calm", is_held=True))
