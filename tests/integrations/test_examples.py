"""The examples `moe` and `finetune`, as they are, through faults."""

import json
import runpy
import sys
from pydoc_data.topics import topics

import harness
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from torch.testing import assert_close

EXAMPLES = harness.ROOT / "examples"
FINETUNE = EXAMPLES / "finetune" / "train.py"

#: Runs the script that follows it. The first round's last rank dies in its fifth step, and with `--resized` the second
#: round stands in its third step until a resize wants it to end.
DISTURBER = """
    import itertools, os, runpy, signal, sys, time

    import trail
    from flexor.runtime import agent
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    is_resized = sys.argv[1] == "--resized"
    del sys.argv[: 1 + is_resized]
    steps, place = itertools.count(1), {name: int(os.environ[name]) for name in ("FLEXOR_ROUND", "RANK", "WORLD_SIZE")}

    def disturb(optimizer, *_):
        if hasattr(optimizer, "optim"):  # ZeRO, which steps the optimizer that it wraps.
            return
        trail.record("step", taken=(taken := next(steps)))
        if (place["FLEXOR_ROUND"], taken, place["RANK"]) == (1, 5, place["WORLD_SIZE"] - 1):
            trail.record("die")
            os.kill(os.getpid(), signal.SIGKILL)
        while is_resized and (place["FLEXOR_ROUND"], taken) == (2, 3) and not agent.loop_channel.wants_pause():
            time.sleep(0.01)

    register_optimizer_step_pre_hook(disturb)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def job_of(example, disturber, *flags, replicas):
    """The example's own manifest, with more flags."""
    manifest = yaml.safe_load((EXAMPLES / example / "job.yaml").read_text())
    harness.pool_of(manifest)["replicas"] = replicas
    [container] = harness.pool_of(manifest)["template"]["spec"]["containers"]
    python, script, *own = container["command"] + container.pop("args", [])
    container["command"] = list(map(str, [python, *disturber, harness.ROOT / script, *own, *flags]))
    container["env"] = [{"name": "PYTHONPATH", "value": str(harness.SCRIPTS)}]
    return manifest


def curve_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights_in(checkpoints, out):
    export = harness.flexor("checkpoint", "export", checkpoints, out)
    assert export.returncode == 0, export.stderr
    return load_file(out / "model.safetensors")


def test_the_flagship_learns_the_same_through_a_killed_worker_and_a_resize(local, trail, script, tmp_path):
    flags = ["--steps=30", "--exact"]
    steps = range(1, 31)
    job = local(job_of("moe", [script(DISTURBER), "--resized"], *flags, "--curve=curve", replicas=2))
    trail.wait("step", round=2, taken=3)
    job.scale(1)
    assert job.code() == 0
    assert len(trail.events("die")) == 1 and harness.reasons(job.status) == ["WorkerFailed"]

    rounds = {}
    for point in (curve := curve_in(trail.folder / "curve")):
        rounds.setdefault(point["pid"], []).append(point)
    killed, resized, last = rounds.values()
    assert [each[0]["workers"] for each in rounds.values()] == [2, 2, 1]
    assert 1 < resized[0]["step"] <= killed[-1]["step"] + 1, "it resumed after the fault"
    assert last[0]["step"] == resized[-1]["step"] + 1, "a resize redoes nothing"

    files = [f"--curve={tmp_path / 'curve'}", f"--checkpoint={tmp_path / 'saved'}"]
    undisturbed = harness.flexor("run", "--no-standby", EXAMPLES / "moe" / "train.py", *flags, *files)
    assert undisturbed.returncode == 0, undisturbed.stderr
    losses = {point["step"]: point["loss"] for point in curve_in(tmp_path / "curve")}
    assert list(losses) == list(steps) and losses[steps[-1]] < losses[1] - 2
    assert {(point["step"], point["loss"]) for point in curve} == set(losses.items())
    disturbed = weights_in(trail.folder / "checkpoints" / "moe", tmp_path / "disturbed")
    assert "blocks.0.moe.gate_up" in disturbed
    assert_close(disturbed, weights_in(tmp_path / "saved", tmp_path / "undisturbed"), rtol=0, atol=0)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "train.txt"
    path.write_text(topics["assignment"], encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, text):
    """A folder with a tiny Llama of random weights, and a tokenizer that has no padding token."""
    folder = tmp_path_factory.mktemp("pretrained")
    pieces = ByteLevelBPETokenizer()
    pieces.train([str(text)], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def finetune(monkeypatch, tmp_path, pretrained, text):
    """Run the example in this process. Its model ends up in `out`."""

    def run(*flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["train.py", f"--model={pretrained}", f"--text={text}", "--output=out", *flags]
        )
        runpy.run_path(str(FINETUNE))["main"]()

    return run


def test_fine_tuning_resumes_after_a_fault_and_ends_with_the_undisturbed_model(
    local, trail, script, pretrained, text, finetune, tmp_path, request
):
    flags = ["--steps=12", "--learning-rate=0.01", "--max-length=32"]
    job = local(job_of("finetune", [script(DISTURBER)], f"--model={pretrained}", f"--text={text}", *flags, replicas=1))
    assert job.code() == 0
    assert len(trail.events("die")) == 1 and harness.reasons(job.status) == ["WorkerFailed"]
    assert 12 - 4 <= len(trail.events("step", round=2)) < 12, "it resumed, and skipped no step"

    request.getfixturevalue("keeper")  # Only now, or the job's workers would find it.
    finetune(*flags)
    output = trail.folder / "data" / "finetuned"
    folders = pretrained, output, tmp_path / "out"
    before, disturbed, undisturbed = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    assert_close(disturbed.state_dict(), undisturbed.state_dict(), rtol=1e-4, atol=1e-5)
    tokens = transformers.AutoTokenizer.from_pretrained(output)(
        topics["assignment"][:200], return_tensors="pt"
    ).input_ids
    assert disturbed(tokens, labels=tokens).loss < before(tokens, labels=tokens).loss - 0.3


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--text=absent.txt", "cannot read --text absent.txt: No such file"),
        ("--text=blank.txt", "blank.txt is empty"),
        ("--text=latin1.txt", "not UTF-8 at byte 3"),
        ("--model=.", "cannot load --model ."),
        ("--max-length=257", "has 256 positions"),
        ("--output=blank.txt", "name a folder"),
        ("--micro-batch=0", "--micro-batch must be at least 1"),
    ],
)
def test_fine_tuning_says_what_is_wrong_with_its_input(finetune, tmp_path, capsys, flag, complaint):
    (tmp_path / "blank.txt").write_text(" \n\n")
    (tmp_path / "latin1.txt").write_text("café au lait", encoding="latin-1")
    with pytest.raises(SystemExit) as refusal:
        finetune(flag)
    assert complaint in f"{refusal.value}{capsys.readouterr().err}"
    assert not (tmp_path / "out").exists()
