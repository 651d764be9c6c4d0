"""`auto_accelerate` without a strategy, on four real ranks. The cases are in `searching.py`."""

import copy
from pathlib import Path

import pytest
import torch
from flexor.accelerate._architecture import architecture_of
from flexor.accelerate.search._candidates import Candidate, candidates, document
from flexor.accelerate.search._estimate import Estimator, optimizer_state
from flexor.accelerate.search._memory import room_in_control_groups
from flexor.accelerate.search._model_copy import ModelCopy
from harness import flexor

from .searching import adamw, build, train

RANKS = 4
LIKE_ONE_PROCESS = ("tensor_wins", "one_rank_runs_out", "one_rank_fails_to_set_up", "by_estimate")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    run = flexor("run", f"--nproc-per-node={RANKS}", Path(__file__).with_name("searching.py"), folder)
    assert run.returncode == 0, run.stdout + run.stderr
    return folder


@pytest.fixture(scope="module")
def results(folder):
    """By case and rank."""
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {name: [results[name] for results in ranks] for name in ranks[0]}


def rows(text):
    """The cells of the table's rows, the last of which is a remark."""
    return [[*line.split(maxsplit=8), ""][:9] for line in text.splitlines() if line.startswith("   ")]


def winner(ranks):
    assert all(result["document"] == ranks[0]["document"] for result in ranks)
    return ranks[0]["document"]


@pytest.mark.filterwarnings("ignore:Loop has nowhere to save")
@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_training_after_a_search_matches_one_process(results, name):
    model = build()
    expected = train(model, adamw(model.parameters()))
    assert all((result["searched"] - expected).abs().max() < 1e-5 for result in results[name])


@pytest.mark.parametrize("name", [*LIKE_ONE_PROCESS, "on_meta", "by_estimate_in_little_memory"])
def test_the_winners_file_loads_again_and_trains_as_after_the_search(results, name):
    assert winner(results[name])["mesh"]["data"] == "auto"
    assert all(result["loaded"].equal(result["searched"]) for result in results[name])


def test_candidates_are_compared_by_samples_a_second(results):
    assert [(*row[:2], row[3], *row[7:]) for row in rows(results["tensor_wins"][0]["log"])] == [
        *(("4", "1", sharding, "8.0", "") for sharding in ("none", "zero1", "hsdp", "fsdp")),
        ("2", "2", "none", "16.0", "chosen"),
        ("2", "2", "fsdp", "16.0", ""),
    ]
    assert not any(rows(result["log"]) for result in results["tensor_wins"][1:])


def test_the_winner_has_an_alternative_for_the_sizes_that_it_does_not_fit(results, folder):
    found = winner(results["tensor_wins"])
    assert [candidate["mesh"]["tensor"] for candidate in (found, *found["alternatives"])] == [2, 1]
    assert found.get("precision", "fp32") == "fp32"
    run = flexor("strategy", "resolve", "--pods=3", "--processes=1", folder / "tensor_wins.yaml")
    assert "fitted" in run.stdout, run.stdout + run.stderr


def test_a_rank_that_runs_out_of_memory_alone_strands_no_other(results):
    ranks = results["one_rank_runs_out"]
    assert [len(result["refusals"]) for result in ranks] == [0, 0, 3, 0]
    assert all("can't allocate memory" in refusal for refusal in ranks[2]["refusals"])
    assert [row[8] for row in rows(ranks[0]["log"]) if row[4] == "no"] == ["out of memory on rank 2"] * 3
    assert winner(ranks)["activationCheckpointing"]


def test_a_failure_is_laid_to_the_rank_that_had_it_first(results):
    ranks = results["one_rank_fails_to_set_up"]
    assert rows(ranks[0]["log"])[0][8] == "failed on rank 1: KeyError: 'planted'"
    assert winner(ranks)["sharding"] != "none"


def test_a_search_leaves_the_model_the_batch_the_generators_and_the_groups_as_they_were(results):
    for result in results["untouched"]:
        assert result["after"] == result["before"]
        assert result["steps"] == 1
    first = results["untouched"][0]
    assert first["had_the_weights"] and "failed" not in first["log"] and winner(results["untouched"])


def test_without_a_batch_memory_alone_decides_and_the_table_says_so(results):
    roomy = results["by_estimate"]
    tight = results["by_estimate_in_little_memory"]
    assert "by memory alone" in roomy[0]["log"] and winner(roomy)["sharding"] == "none"
    assert (winner(tight)["sharding"], winner(tight)["activationCheckpointing"]) == ("fsdp", True)
    assert "On fewer than 3 ranks" in tight[0]["log"]


def test_ranks_with_and_without_an_accelerator_measure_their_memory_in_step(results):
    assert [result["budgets"][1] for result in results["unlike_devices"]] == [900] * RANKS


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nothing_fits", "Use more ranks"),
        ("broken_loss", "model(batch).no_such_method()"),
        ("loss_of_the_original", "have it call its first argument"),
        ("half_a_sample", "`loss_of` was given without `sample_batch`"),
    ],
)
def test_all_ranks_say_why_there_is_no_winner(results, name, words):
    assert all(words in result["error"] for result in results[name])


def test_tensor_groups_are_offered_only_where_the_model_and_the_pod_allow_them():
    def degrees(model, per_pod):
        return {candidate.tensor for candidate in candidates(model, architecture_of(model), 8, per_pod)}

    assert degrees(build(), 8) == degrees(build(splits=True), 1) == {1}
    assert degrees(build(splits=True, width=6), 8) == {1, 2}
    assert degrees(build(splits=True, width=8), 4) == {1, 2, 4}


def test_an_alternative_that_could_never_be_used_is_left_out():
    found = document([Candidate(tensor=2), Candidate(tensor=4), Candidate(expert=4), Candidate("fsdp"), Candidate()])
    assert [(it["mesh"]["expert"], it["sharding"]) for it in found["alternatives"]] == [(4, "none"), (1, "fsdp")]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
def test_the_estimate_is_what_a_real_step_leaves(kind):
    model = build(width=256)
    model.blocks[0].requires_grad_(False)
    state = optimizer_state(lambda: ModelCopy(model, kind, None))
    estimate = Estimator(model, architecture_of(model), state, per_pod=1).bytes(Candidate(), ranks=1)

    real = copy.deepcopy(model)
    optimizer = kind([each for each in real.parameters() if each.requires_grad])
    real(torch.ones(8)).sum().backward()
    optimizer.step()
    tensors = [*real.parameters(), *(it.grad for it in real.parameters() if it.requires_grad)]
    tensors += [value for each in optimizer.state.values() for value in each.values()]
    assert estimate == pytest.approx(sum(each.nbytes for each in tensors), rel=0.15)


def test_the_limits_of_a_container_and_of_its_pod_count_and_their_cache_does_not(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("1:cpu:/\n0::/pod/main/inner\n")
    for name, limit in {"pod": 1000, "pod/main": 500, "pod/main/inner": "max"}.items():
        (group := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True)
        files = {"memory.max": limit, "memory.current": 300, "memory.stat": "anon 200\ninactive_file 100"}
        for file, text in files.items():
            (group / file).write_text(f"{text}\n")
    assert list(room_in_control_groups(tmp_path)) == [300, 800]
