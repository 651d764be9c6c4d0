//! Amounts of accelerators, CPU, memory and pods, and arithmetic on them.

/// What a pod takes, or what a node or a quota has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Resources {
    pub accelerators: u64,
    pub millicores: u64,
    pub memory_bytes: u64,
    pub pods: u64,
}

impl Resources {
    /// What is left after taking `other` away.
    pub fn less(self, other: Self) -> Self {
        self.with(other, u64::saturating_sub)
    }

    pub(crate) fn with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            accelerators: combine(self.accelerators, other.accelerators),
            millicores: combine(self.millicores, other.millicores),
            memory_bytes: combine(self.memory_bytes, other.memory_bytes),
            pods: combine(self.pods, other.pods),
        }
    }

    pub(crate) fn covers(self, pod: Self) -> bool {
        self.amounts().into_iter().zip(pod.amounts()).all(|(have, need)| have >= need)
    }

    /// How many of `pod` fit in it.
    pub fn holds(self, pod: Self) -> u32 {
        let each = self.amounts().into_iter().zip(pod.amounts()).filter_map(|(have, need)| have.checked_div(need));
        each.fold(u32::MAX, |minimum, count| minimum.min(count.try_into().unwrap_or(u32::MAX)))
    }

    /// Its dominant share: the largest fraction that it is of any one resource in `total`.
    pub(crate) fn share_of(self, total: Self) -> f64 {
        let shares = self.amounts().into_iter().zip(total.amounts()).map(|(own, all)| own as f64 / all.max(1) as f64);
        shares.fold(f64::MIN_POSITIVE, f64::max)
    }

    fn amounts(self) -> [u64; 4] {
        [self.accelerators, self.millicores, self.memory_bytes, self.pods]
    }
}
