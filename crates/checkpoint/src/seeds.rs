//! Which seeds the simulations run.

use std::ops::Range;

/// The range in `FLEXOR_TEST_SEEDS`, such as `0..10000`, or else `few`.
pub fn chosen_or(few: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("FLEXOR_TEST_SEEDS") else { return few };
    let (first, end) = seeds.split_once("..").expect("a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}
