//! Tests of checking, fitting and the search for sizes.

use proptest::prelude::{ProptestConfig, prop, prop_assert_eq, proptest};
use serde_json::Value;

use super::*;

fn read(yaml: &str) -> Result<Strategy, String> {
    let value: Value = serde_saphyr::from_str(&format!("{{version: 1, {yaml}}}")).unwrap();
    Strategy::from_value(value).map_err(|problems| problems[0].to_string())
}

fn sizes(unit: u32, pools: &[(u32, u32, u32)]) -> AllowedSizes {
    let supply = |(&(minimum, maximum, processes), pool): (_, char)| PoolRange {
        pool: pool.into(),
        minimum,
        maximum,
        processes: vec![processes],
    };
    AllowedSizes { pools: pools.iter().zip('a'..).map(supply).collect(), unit }
}

/// The shapes of pools that are given as (pods, workers in each).
fn shapes(pools: &[(u32, u32)]) -> Vec<Shape> {
    let shape = |(&(pods, processes), pool): (_, char)| Shape::of(&pool.to_string(), vec![processes; pods as usize]);
    pools.iter().zip('a'..).map(shape).collect()
}

#[test]
fn auto_takes_the_ranks_that_are_left() {
    let cases = [
        // strategy, pods, workers in each, then data, tensor and pipeline or why not
        ("", 3, 2, Ok([6, 1, 1])),
        ("mesh: {tensor: 2, pipeline: 3}", 3, 4, Ok([2, 2, 3])),
        ("mesh: {pipeline: auto}", 3, 1, Ok([1, 1, 3])),
        ("mesh: {data: 3, tensor: auto}", 3, 4, Ok([3, 4, 1])),
        ("mesh: {context: 2, expert: 4}", 1, 4, Ok([2, 1, 1])),
        ("mesh: {tensor: 2}, alternatives: [{mesh: {pipeline: 3}}, {mesh: {}}]", 3, 1, Ok([1, 1, 3])),
        (
            "mesh: {tensor: 2, pipeline: 2}",
            3,
            2,
            Err("tensor 2 x pipeline 2 = 4 does not divide the number of ranks, 6"),
        ),
        ("mesh: {data: 4}", 3, 1, Err("data 4 is not the number of ranks, 3")),
        ("mesh: {tensor: 2}", 4, 1, Err("tensor 2 does not divide the number of workers in a pod, 1")),
        ("mesh: {expert: 2}", 3, 1, Err("expert 2 does not divide data x context = 3")),
        ("mesh: {pipeline: auto}, layerSplit: [1, 2]", 3, 1, Err("pipeline is 3, and layerSplit has 2 entries")),
        ("mesh: {pipeline: auto}, layers: 2", 3, 1, Err("pipeline 3 has more stages than 2 layers")),
        ("pools: {b: {}}", 1, 1, Err("`pools` names b, and the job's pools are a")),
        ("mesh: {data: 1000000, tensor: 1000000, pipeline: 1000000}", 1, 1, Err("= 1000000000000000000 is not")),
    ];
    for (yaml, pods, processes, expected) in cases {
        match (read(yaml).unwrap().fit(&shapes(&[(pods, processes)])), expected) {
            (Ok(Fitted { mesh: Some(it), .. }), Ok(degrees)) => assert_eq!([it.data, it.tensor, it.pipeline], degrees),
            (Err(misfit), Err(why)) => assert!(misfit.to_string().contains(why), "{misfit}"),
            (fitted, _) => panic!("{yaml}: {fitted:?}"),
        }
    }
}

#[test]
fn an_alternative_inherits_all_but_the_split_of_another_mesh() {
    let strategy = read("mesh: {pipeline: 2}, layerSplit: [1, 3], precision: bf16, alternatives: [{mesh: {}}]");
    let fitted = strategy.unwrap().fit(&shapes(&[(3, 1)])).unwrap();
    assert_eq!((fitted.precision, fitted.layer_split), (Precision::Bf16, None));
}

#[test]
fn pools_with_their_own_meshes_make_one_pipeline() {
    let yaml = "layers: 9, pools: {a: {mesh: {tensor: 4}, layerSplit: [5]}, b: {mesh: {tensor: 2, pipeline: 2}, layerSplit: [2, 2]}}";
    let fitted = read(yaml).unwrap().fit(&shapes(&[(1, 8), (1, 8)])).unwrap();

    assert_eq!((fitted.mesh, fitted.layer_split.as_deref()), (None, Some(&[5, 2, 2][..])));
    let at = |rank| fitted.mesh_at(rank).map(|mesh| [mesh.data, mesh.tensor, mesh.pipeline]);
    assert_eq!([7, 8].map(at), [Some([2, 4, 3]), Some([2, 2, 3])]);
    let alike = read("pools: {a: {}, b: {}}").unwrap().fit(&shapes(&[(1, 2), (2, 1)])).unwrap();
    assert_eq!(alike.mesh.map(|mesh| [mesh.data, mesh.pipeline]), Some([2, 2]));
}

#[test]
fn what_fits_no_size_at_all_is_refused_with_its_field() {
    let cases = [
        ("mesh: {data: auto, tensor: auto}", "mesh: data and tensor are `auto`"),
        ("mesh: {data: 3, expert: 2}", "mesh: expert 2 does not divide"),
        ("mesh: {tensor: 0}", "mesh.tensor: it must be at least 1"),
        ("mesh: {tensor: all}", "mesh.tensor: \"all\" must match ^auto$"),
        ("mesh: {tensors: 2}", "mesh.tensors: unknown field: did you mean `tensor`?"),
        ("sharding: zero2", "sharding: \"zero2\" is not supported: use none or zero1 or fsdp or hsdp"),
        ("layerSplit: [1, 2]", "layerSplit: pipeline is 1, and layerSplit has 2 entries"),
        (
            "layers: 4, alternatives: [{mesh: {pipeline: 2}, layerSplit: [1, 2]}]",
            "alternatives[0].layerSplit: 1 + 2 = 3",
        ),
        ("layers: 4, pools: {a: {layerSplit: [1]}, b: {layerSplit: [2]}}", "pools: 1 + 2 = 3 layers"),
        ("pools: {a: {layerSplit: [1]}, b: {}}", "pools: give each pool a layerSplit"),
        ("pools: {a: {layerSplit: [1, 1]}}", "pools.a.layerSplit: pipeline is 1"),
        ("layers: 2, mesh: {pipeline: 4}", "layers: pipeline 4 has more stages"),
        ("pools: {a: {}, b: {}}, layerSplit: [1, 2, 3]", "layerSplit: pipeline is 2"),
        ("mesh: {}, pools: {a: {}}", "mesh: `pools` takes its place"),
    ];
    for (yaml, expected) in cases {
        let problem = read(yaml).unwrap_err();
        assert!(problem.starts_with(expected), "{problem}");
    }
}

#[test]
fn a_refusal_has_the_arithmetic_and_the_nearest_sizes() {
    let refusal = sizes(1, &[(5, 7, 2)]).check(&read("mesh: {tensor: 2, pipeline: 4}").unwrap()).unwrap_err();
    assert_eq!(
        refusal,
        "the strategy fits no size that the job allows. With 7 pods of 2 workers, tensor 2 x pipeline 4 = 8 does not \
         divide the number of ranks, 14. It would fit 4 pods of 2 workers, or 8 pods of 2 workers. Allow that, or list \
         an alternative"
    );
    let hopeless = sizes(1, &[(1, 500, 2); 16]).check(&read("mesh: {tensor: 4}").unwrap()).unwrap_err();
    assert!(hopeless.contains("No number of such pods was found"), "{hopeless}");
}

#[test]
fn a_small_fixed_mesh_is_found_among_wide_pools() {
    assert_eq!(sizes(1, &[(1, 5000, 1); 3]).largest(&read("mesh: {data: 64}").unwrap()), Some(vec![62, 1, 1]));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_search_finds_as_many_ranks_as_trying_every_size(
        pools in prop::array::uniform3((1..3u32, 0..5u32, 1..5u32)),
        unit in 1..4u32,
        yaml in prop::sample::select(&[
            "mesh: {pipeline: 5}",
            "mesh: {tensor: 2, expert: 3}",
            "mesh: {data: 7}, alternatives: [{mesh: {data: 12}}, {mesh: {pipeline: 9}}]",
            "mesh: {data: 5, tensor: auto}, alternatives: [{mesh: {data: 2, pipeline: auto}, layerSplit: [1, 1, 1]}]",
            "pools: {a: {mesh: {pipeline: auto}}, b: {mesh: {pipeline: auto, tensor: 2}}, c: {}}, layers: 6",
            "pools: {a: {mesh: {pipeline: 2}}, b: {mesh: {expert: 3}}, c: {}}",
        ][..]),
    ) {
        let strategy = read(yaml).unwrap();
        let pools = pools.map(|(minimum, more, processes)| (minimum, minimum + more, processes));
        let ranks = |pods: Vec<u32>| {
            let shapes = shapes(&Vec::from_iter(pods.iter().zip(pools).map(|(&pods, pool)| (pods, pool.2))));
            let fits = pods.iter().sum::<u32>() % unit == 0 && strategy.fit(&shapes).is_ok();
            fits.then(|| shapes.iter().map(|shape| shape.ranks).sum::<u32>())
        };
        let range = |pool: usize| pools[pool].0..=pools[pool].1;
        let all = range(0).flat_map(|a| range(1).flat_map(move |b| range(2).map(move |c| vec![a, b, c])));

        prop_assert_eq!(sizes(unit, &pools).largest(&strategy).map(ranks), all.filter_map(ranks).max().map(Some));
    }
}
