"""23 samples in global batches of 10 and micro-batches of 3: the steps of an epoch have 4, 4 and 1 micro-batches."""

import math

import pytest

from .comparing import distance, global_batches
from .training import CLIP, reference

SIZES = (1, 2, 3)
STYLES = ("plain", "ddp", "fsdp")
TOLERANCE = 2e-6

#: In order, these make the second micro-batch and all of the third step count for nothing.
TOKENS = {"by_tokens": True, "unlabelled": [3, 4, 5, 20, 21, 22]}
LIKE_REFERENCE = {
    **{style: {"style": style} for style in (*STYLES, "hsdp", "zero", "ddp zero", "ddp static", "ddp views")},
    **{f"{style}, clipped by PyTorch": {"style": f"{style} torch"} for style in ("ddp", "fsdp")},
    **{f"{style} tokens": {"style": style, "shuffle": False, **TOKENS} for style in STYLES},
    **{f"{style} branches": {"style": style, "branches": True} for style in STYLES},
    "exact tokens branches": {"style": "plain", "exact": True, "shuffle": False, "branches": True, **TOKENS},
    "one micro-batch": {"style": "plain", "micro_batch": 10, "workers": 1},
}
COMPILED = {f"{style} compiled": {"style": f"{style} compiled"} for style in STYLES}
NOISY = {f"{style} noisy": {"style": style, "noisy": True} for style in STYLES}
FP16 = {f"{style} fp16": {"style": style, "fp16": True, "steps": 9} for style in STYLES}
EXACT = {
    f"{style} exact": {"style": style, "exact": True, "noisy": True, "branches": True, **TOKENS}
    for style in ("plain", "ddp", "ddp zero")
}
OTHERS = {
    "workers": {"style": "plain", "noisy": True, "workers": 2},
    "fsdp exact": {"style": "fsdp", "exact": True},
    "batch norm": {"run": "batch_norm"},
    "batch norm exact": {"run": "batch_norm", "exact": True},
    "norms": {"run": "norms"},
    "disagree": {"run": "disagree"},
}


def launched(folder):
    cases = LIKE_REFERENCE | NOISY | FP16 | EXACT | OTHERS
    return {size: cases | (COMPILED if size == 2 else {}) for size in SIZES}


def assert_like_reference(ranks, case):
    options = {name: case[name] for name in ("by_tokens", "unlabelled", "branches") if name in case}
    expected = reference(global_batches(ranks), **options)
    assert max(expected["norms"]) > CLIP
    for result in ranks:
        assert distance(result, expected) < TOLERANCE
        assert result["losses"] == pytest.approx(expected["losses"], rel=1e-5)
        assert result["norms"] == pytest.approx(expected["norms"], rel=1e-5)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", LIKE_REFERENCE)
def test_weights_losses_and_gradient_norms_are_those_of_plain_pytorch(results, name, size):
    assert_like_reference(results[size][name], LIKE_REFERENCE[name])


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_model_trains_as_in_plain_pytorch(results, name):
    assert_like_reference(results[2][name], COMPILED[name])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("style", STYLES)
def test_each_sample_counts_once_an_epoch_and_padding_is_marked(results, style, size):
    ranks = results[size][style]
    steps = global_batches(ranks)
    assert [len(step) for step in steps] == [10, 10, 3, 10, 10, 3, 10]
    assert list(map(set, steps)) == list(map(set, global_batches(results[1]["plain"])))
    for epoch in (steps[:3], steps[3:6]):
        assert sorted(sample for step in epoch for sample in step) == list(range(23))
    for result in ranks:
        assert result["seen"] == [sample for step in result["samples"] for sample in step]


def test_a_plain_model_gets_no_padding(results):
    assert all(result["loaded"] == result["seen"] for result in results[3]["plain"])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", [*NOISY, "workers"])
def test_dropout_and_augmentation_depend_on_neither_ranks_nor_loader_workers(results, name, size):
    [alone] = results[1]["plain noisy"]
    assert distance(alone, results[1]["plain"][0]) > 1e-2
    assert all(distance(result, alone) < TOLERANCE for result in results[size][name])


def test_loader_workers_do_all_the_loading(results):
    assert not any(result["loaded"] for result in results[2]["workers"])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", FP16)
def test_fp16_skips_the_same_steps_at_any_size(results, name, size):
    [alone] = results[1]["plain fp16"]
    assert not math.isfinite(alone["norms"][0]) and math.isfinite(alone["norms"][-1])
    for result in results[size][name]:
        assert result["scales"] == alone["scales"]
        assert distance(result, alone) < 1e-3


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", EXACT)
def test_exact_gives_the_same_bits_at_any_size(results, name, size):
    [alone] = results[1]["plain exact"]
    for result in results[size][name]:
        assert distance(result, alone) == 0
        assert (result["losses"], result["norms"]) == (alone["losses"], alone["norms"])


def test_the_norm_of_whole_gradients_has_the_same_bits_at_any_size(results):
    [alone] = results[1]["norms"]
    assert all(result["norms"] == alone["norms"] for size in SIZES for result in results[size]["norms"])


def test_exact_is_refused_for_fsdp(results):
    assert all("cannot work with FSDP2" in result["error"] for result in results[2]["fsdp exact"])


def test_batch_norm_is_warned_of_and_its_statistics_are_rank_0s(results):
    first, *others = results[3]["batch norm"]
    assert any("running statistics" in warning for warning in first["warnings"])
    assert first["mean"].all() and all(other["mean"].equal(first["mean"]) for other in others)


def test_exact_gives_batch_norm_the_same_statistics_at_any_size(results):
    [alone] = results[1]["batch norm exact"]
    assert alone["mean"].all()
    assert all(result["mean"].equal(alone["mean"]) for size in SIZES for result in results[size]["batch norm exact"])


def test_all_ranks_refuse_arguments_that_differ_between_them(results):
    assert all("seed is 0 on rank 0 and 1 on rank 1" in result["error"] for result in results[3]["disagree"])


def test_having_nowhere_to_save_is_said_once(results):
    warnings = [warning for result in results[3]["plain"] for warning in result["warnings"]]
    assert len(warnings) == 1 and "nowhere to save" in warnings[0]
