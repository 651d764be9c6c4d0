//! The Rust API. What the kernels compute is tested through Python, against PyTorch.

use flexor_kernels::DType::{Bf16, E4m3, F16, F32, I32, U8};
use flexor_kernels::ops::{self, Activation, ExpertForm, Panels, ScaleLayout};
use flexor_kernels::{Buffer, Capability, DType, Error, Result, Stream, Tensor};

fn view(address: u64, device: i32, dtype: DType, shape: &[usize], strides: &[usize]) -> Tensor<'static> {
    // SAFETY: these views only reach streams that run nothing.
    unsafe { Tensor::from_raw(address, device, dtype, shape, strides) }.unwrap()
}

fn tensor(dtype: DType, shape: &[usize]) -> Tensor<'static> {
    let strides: Vec<usize> = (1..=shape.len()).map(|i| shape[i..].iter().product()).collect();
    view(256, -1, dtype, shape, &strides)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, argument: &str, cause: &str) {
    match result.map(drop) {
        Err(Error::Argument { name, problem }) => {
            assert!(name == argument && problem.contains(cause), "`{name}` {problem}")
        }
        other => panic!("expected `{argument}` to be refused, got {other:?}"),
    }
}

fn hopper() -> Stream {
    Stream::compile_only(Capability::HOPPER).unwrap()
}

#[test]
fn each_way_a_tensor_can_be_unfit_is_named() {
    let out = tensor(Bf16, &[4, 8]);
    for (x, argument, cause) in [
        (tensor(F32, &[4, 16]), "x", "must have bf16 or f16"),
        (tensor(F16, &[4, 16]), "out", "must have f16"),
        (tensor(Bf16, &[64]), "x", "2 dimensions"),
        (tensor(Bf16, &[4, 15]), "x", "halves"),
        (tensor(Bf16, &[5, 16]), "out", "must have [5, 8]"),
        (tensor(Bf16, &[1 << 31, 16]), "x", "2^30"),
        (view(256, 3, Bf16, &[4, 16], &[16, 1]), "x", "device 3"),
        (view(256, -1, Bf16, &[4, 16], &[32, 1]), "x", "contiguous"),
        (view(257, -1, Bf16, &[4, 16], &[16, 1]), "x", "aligned"),
        (view(0, -1, Bf16, &[4, 16], &[16, 1]), "x", "null"),
    ] {
        assert_refused(ops::swiglu(&hopper(), &x, None, true, &out), argument, cause);
    }
}

#[test]
fn fp8_needs_whole_aligned_blocks() {
    let quantize = |x| ops::quantize(&hopper(), &x, &tensor(E4m3, &[2, 128]), &tensor(F32, &[1, 2]));
    assert_refused(quantize(tensor(Bf16, &[2, 100])), "x", "multiple of 128");
    assert_refused(quantize(view(258, -1, Bf16, &[2, 128], &[128, 1])), "x", "multiple of 16");
}

#[test]
fn tiled_scales_include_their_padding() {
    let scales = tensor(U8, &[15]);
    let source = ScaleLayout::Linear;
    let target = ScaleLayout::R128c4;
    assert_refused(ops::convert_scales(&hopper(), &scales, 3, 5, source, target, &scales), "out", "[1024]");
}

#[test]
fn groups_must_leave_enough_experts() {
    let logits = tensor(F32, &[2, 12]);
    let weights = tensor(F32, &[2, 4]);
    let chosen = tensor(I32, &[2, 4]);
    let select =
        |groups, top| ops::select_experts(&hopper(), &logits, None, true, true, 1.0, groups, top, &weights, &chosen);
    assert_refused(select(5, 1), "groups", "divide");
    assert_refused(select(4, 5), "top_groups", "1 to 4");
    assert_refused(select(4, 1), "chosen", "only 3");
}

#[test]
fn the_grouped_gemm_needs_hopper_and_aligned_rows() {
    let weights = tensor(Bf16, &[2, 8, 8]);
    let offsets = tensor(I32, &[3]);
    let scratch = tensor(I32, &[1]);
    let gemm = |stream, x| ops::grouped_gemm(&stream, &x, &weights, &offsets, &scratch, false, &x);
    assert_refused(gemm(Stream::compile_only(Capability(100)).unwrap(), tensor(Bf16, &[64, 8])), "stream", "9.0");
    assert_refused(gemm(hopper(), tensor(Bf16, &[65, 8])), "offsets", "`align` of 64");
    assert_refused(Stream::compile_only(Capability(75)), "device", "need 8.0");
}

#[test]
fn attention_refuses_what_its_kernel_cannot_read() {
    let q = tensor(Bf16, &[1, 4, 2, 64]);
    let plan = tensor(I32, &[ops::attention_plan_size(1, 1)]);
    let log_sums = tensor(F32, &[1, 2, 4]);
    let attend = |k: Tensor, extent: Option<Tensor>, scale| {
        ops::attention(&hopper(), &q, &k, &k, None, extent.as_ref(), true, scale, &plan, &q, &log_sums)
    };
    assert_refused(attend(tensor(Bf16, &[1, 4, 3, 64]), None, 1.0), "k", "a divisor of 2");
    assert_refused(attend(view(256, -1, Bf16, &[1, 4, 2, 64], &[520, 130, 65, 1]), None, 1.0), "k", "strides");
    assert_refused(attend(tensor(Bf16, &[1, 200, 2, 64]), None, 1.0), "plan", "must have");
    assert_refused(attend(q, Some(tensor(U8, &[1, 5])), 1.0), "key_extent", "must have [1, 4]");
    assert_refused(attend(q, Some(tensor(I32, &[3])), 1.0), "key_extent", "as many sequences");
    assert_refused(attend(q, None, -1.0), "scale", "positive");
}

#[test]
fn attention_needs_no_more_scratch_than_whole_tiles_take() {
    for (rows, packed, dim) in (1..400).flat_map(|rows| [(rows, None, 64), (rows, Some(0), 128), (rows, Some(9), 64)]) {
        let [height, width] = ops::attention_scratch_shape([1, rows, 3, dim], packed);
        assert!(height * width <= 3 * ops::attention_tiles(1, rows, packed) * 128 * (dim + 2));
    }
}

#[test]
fn attention_refuses_too_little_scratch_in_either_shape() {
    let q = tensor(Bf16, &[1, 4, 2, 64]);
    let sums = tensor(F32, &[1, 2, 4]);
    let stream = hopper();
    let plan = tensor(I32, &[ops::attention_plan_size(1, 1)]);
    let backward = |room| {
        ops::attention_backward(&stream, &q, &q, &q, &q, &q, &sums, None, None, true, 1.0, &plan, &room, &q, &q, &q)
    };
    assert_refused(backward(tensor(F32, &[9, 256])), "scratch", "must have [10, 256]");
    assert_refused(backward(tensor(F32, &[2, 1, 8192])), "scratch", "must have [2, 1, 8448]");
}

#[test]
fn attention_refuses_options_that_do_not_fit() {
    let q = tensor(Bf16, &[1, 4, 2, 64]);
    let sums = tensor(F32, &[1, 2, 4]);
    let stream = hopper();
    let plan = tensor(I32, &[ops::attention_plan_size(1, 1)]);
    let forward = |v, sinks, causal| {
        ops::general_attention(&stream, &q, &q, &v, None, None, Some(&sinks), causal, 3, 1.0, &plan, &q, &sums)
    };
    let sinks = tensor(F32, &[2]);
    assert_refused(forward(q, sinks, false), "window", "needs `causal`");
    assert_refused(forward(q, tensor(F32, &[1]), true), "sinks", "must have [2]");
    assert_refused(forward(tensor(Bf16, &[1, 4, 2, 128]), sinks, true), "v", "must have [1, 4, 2, 64]");

    let scratch = tensor(F32, &ops::attention_scratch_shape([1, 4, 2, 64], None));
    let backward = |turns, shares| {
        let sinks = Some(&sinks);
        let turns = Some(&turns);
        ops::general_attention_backward(
            &stream, &q, None, &q, &q, &q, &q, &sums, None, None, sinks, true, 3, 1.0, &plan, &scratch, turns, &q, &q,
            &q, shares,
        )
    };
    assert_refused(backward(tensor(I32, &[1]), Some(&sums)), "turns", "must have [2]");
    assert_refused(backward(tensor(I32, &[2]), None), "sink_shares", "with `sinks`");
}

#[test]
fn decoding_takes_one_query_and_masks_that_fit() {
    let q = tensor(Bf16, &[1, 1, 2, 64]);
    let k = tensor(Bf16, &[1, 4, 2, 64]);
    let decode = |q, mask| ops::attention_decode(&hopper(), &q, &k, &k, None, Some(&mask), 1.0, &q);
    assert_refused(decode(k, tensor(U8, &[1, 4])), "q", "must have one");
    assert_refused(decode(q, tensor(U8, &[1, 3])), "key_mask", "must have [1, 4]");
}

#[test]
fn a_launch_that_is_too_large_names_its_own_argument() {
    let x = tensor(Bf16, &[1, 1 << 20]);
    let index_map = tensor(I32, &[1 << 20, 1]);
    let out = tensor(Bf16, &[1 << 20, 1 << 20]);
    assert_refused(ops::finalize(&hopper(), &x, &index_map, None, &out), "out", "too large for one launch");
}

#[test]
fn sorted_rows_is_the_most_that_any_choice_needs() {
    for (slots, align) in (0..20).flat_map(|slots| (1..7).map(move |align| (slots, align))) {
        let splits = (0..=slots).flat_map(|a| (0..=slots - a).map(move |b| [a, b, slots - a - b]));
        let most = splits.map(|counts| counts.iter().map(|count: &usize| count.next_multiple_of(align)).sum()).max();
        assert_eq!(Some(ops::sorted_rows(slots, 3, align)), most);
    }
}

#[test]
fn a_form_is_checked() {
    let x = tensor(Bf16, &[2, 16]);
    let weights = tensor(F32, &[2]);
    let out = tensor(Bf16, &[2, 8]);
    let plain = ExpertForm::SWIGLU;
    for (form, cause) in [
        (ExpertForm { limit: f32::NAN, ..plain }, "limit"),
        (ExpertForm { limit: 0.0, ..plain }, "limit"),
        (ExpertForm { up_offset: f32::INFINITY, ..plain }, "up_offset"),
        (ExpertForm { activation: Activation::Gelu, alpha: 2.0, ..plain }, "only SiLU"),
    ] {
        assert_refused(ops::weighted_swiglu(&hopper(), &x, &weights, form, &out), "form", cause);
    }
}

#[test]
fn gathered_fp8_tokens_must_fit_their_scales_and_slots() {
    let weights = Panels { data: tensor(E4m3, &[6, 8, 128]), scales: tensor(F32, &[6, 8]) };
    let offsets = tensor(I32, &[4]);
    let scratch = tensor(I32, &[1]);
    let out = tensor(Bf16, &[64, 8]);
    for (width, scale_rows, slots, top_k, name, cause) in [
        (128, 64, 64, 4, "x", "[5, 256]"),
        (256, 5, 64, 4, "x", "[2, 64]"),
        (256, 64, 20, 4, "row_slots", "[64]"),
        (256, 64, 64, 0, "top_k", "is 0"),
    ] {
        let x = Panels { data: tensor(E4m3, &[5, width]), scales: tensor(F32, &[2, scale_rows]) };
        let slots = tensor(I32, &[slots]);
        let result =
            ops::grouped_gemm_fp8(&hopper(), &x, Some(&slots), top_k, &weights, None, &offsets, &scratch, &out);
        assert_refused(result, name, cause);
    }
}

#[test]
fn fp8_operands_must_have_a_panel_for_each_step() {
    let panels =
        |count, lines| Panels { data: tensor(E4m3, &[count, lines, 128]), scales: tensor(F32, &[count, lines]) };
    let offsets = tensor(I32, &[4]);
    let scratch = tensor(I32, &[1]);
    let out = tensor(Bf16, &[64, 8]);
    let x = panels(2, 64);
    let result = ops::grouped_gemm_fp8(&hopper(), &x, None, 1, &panels(3, 8), None, &offsets, &scratch, &out);
    assert_refused(result, "weights", "[6, 8, 128]");
    let result = ops::sorted_panels(&hopper(), &out, None, &offsets, 1, false, None, Some(&panels(1, 8)));
    assert_refused(result, "by_columns", "[2, 8, 128]");
}

#[test]
#[ignore = "needs a GPU"]
fn tokens_go_to_their_experts_rows() -> Result<()> {
    let stream = Stream::new(0)?;
    let ints = |shape: &[usize]| Buffer::zeros(&stream, I32, shape);
    let chosen = Buffer::from_bytes(&stream, I32, &[3, 1], [1, 0, 1].map(i32::to_ne_bytes).as_flattened())?;
    let scratch = ints(&[ops::SORT_CHUNKS, 2])?;
    let index_map = ints(&[3, 1])?;
    let row_slots = ints(&[4])?;
    let offsets = ints(&[3])?;
    let counts = ints(&[2])?;
    let index_map = index_map.tensor();
    let row_slots = row_slots.tensor();
    ops::sort_slots(
        &stream,
        &chosen.tensor(),
        0,
        2,
        &scratch.tensor(),
        &index_map,
        &row_slots,
        &offsets.tensor(),
        &counts.tensor(),
    )?;

    let x = Buffer::from_bytes(&stream, E4m3, &[3, 1], &[10, 20, 30])?;
    let out = Buffer::from_bytes(&stream, E4m3, &[4, 1], &[99; 4])?;
    ops::permute(&stream, &x.tensor(), &index_map, &row_slots, &out.tensor())?;
    assert_eq!(out.to_bytes()?, [20, 0, 10, 30]);
    Ok(())
}
