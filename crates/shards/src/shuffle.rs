//! A shuffle that takes no memory. Stored positions rely on it, so it must never change.

const ROUNDS: u64 = 6;

/// The element at `index` in the permutation of `0..count` that `keys` select.
///
/// It is a Feistel network on the fewest bits that hold `count`, applied again until the result is in range.
pub fn shuffled(index: u64, count: u64, keys: [u64; 3]) -> u64 {
    debug_assert!(index < count);
    let key = keys.into_iter().fold(0, |key, part| mix(key ^ part));
    let half = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    let permute = |number: u64| {
        let round = |(left, right): (u64, u64), round: u64| (right, left ^ (mix(mix(key ^ round) ^ right) & mask));
        let (left, right) = (0..ROUNDS).fold((number >> half, number & mask), round);
        left << half | right
    };
    let mut number = permute(index);
    while number >= count {
        number = permute(number);
    }
    number
}

/// A step of the generator SplitMix64.
fn mix(number: u64) -> u64 {
    let number = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_count_is_permuted_and_any_shard_may_come_first() {
        for count in [1, 2, 3, 16, 17, 1000] {
            assert!(BTreeSet::from_iter((0..count).map(|at| shuffled(at, count, [7, 0, 0]))).into_iter().eq(0..count));
        }
        assert_eq!(BTreeSet::from_iter((0..200).map(|epoch| shuffled(0, 10, [0, epoch, 0]))).len(), 10);
        assert!(shuffled(u64::MAX - 1, u64::MAX, [0; 3]) < u64::MAX);
    }
}
