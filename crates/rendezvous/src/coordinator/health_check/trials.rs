//! One health check of some pods: trials in pairs, with other partners for those that fail or are slow.
//!
//! A pair's failure could be either's. So a pod is blamed only when it has failed twice, once with a pod that is
//! known to be good or all by itself. When nobody can be singled out, nobody is.

use std::collections::BTreeMap;

use crate::{Assignment, HealthCheckResult, PodName};

const MAX_PASSES: u32 = 4;
/// A pod is slow if its best time is over twice the median, and this many microseconds above it.
const MARGIN_MICROSECONDS: u32 = 20_000;

#[derive(Debug)]
pub struct HealthCheck {
    pub pool: usize,
    participants: BTreeMap<PodName, Participant>,
    passes: u32,
    /// Whether the check is known to be one that a good pod of this pool passes.
    pub can_be_passed: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Good,
    Slow(String),
    Faulty(String),
    /// It failed, but so did all that it could be compared with.
    Unclear(String),
}

#[derive(Debug, Default)]
struct Participant {
    trial: Option<Trial>,
    /// Each partner so far, and the microseconds or the failure. `None` is a trial alone.
    results: Vec<(Option<PodName>, Result<u32, String>)>,
}

#[derive(Clone, Debug)]
struct Trial {
    assignment: Assignment,
    partner: Option<PodName>,
    result: Option<Result<u32, String>>,
    /// The partner's reason, once it has failed.
    abandoned: Option<String>,
}

impl HealthCheck {
    pub fn new(pool: usize, pods: impl IntoIterator<Item = PodName>, can_be_passed: bool) -> Self {
        Self {
            pool,
            participants: pods.into_iter().map(|pod| (pod, Participant::default())).collect(),
            passes: 0,
            can_be_passed,
        }
    }

    pub fn has(&self, pod: &PodName) -> bool {
        self.participants.contains_key(pod)
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodName> {
        self.participants.keys()
    }

    /// The trial that `pod` is in, and whether it should give up because its partner has failed or gone.
    pub fn trial(&self, pod: &PodName) -> Option<(Assignment, bool)> {
        let trial = self.participants.get(pod)?.trial.as_ref()?;
        let is_partner_gone = trial.partner.as_ref().is_some_and(|partner| !self.has(partner));
        Some((trial.assignment, is_partner_gone || trial.abandoned.is_some()))
    }

    pub fn retain(&mut self, is_present: impl Fn(&PodName) -> bool) {
        self.participants.retain(|pod, _| is_present(pod));
    }

    pub fn record(&mut self, pod: &PodName, HealthCheckResult { assignment, result }: &HealthCheckResult) {
        let trial = self.participants.get_mut(pod).and_then(|participant| participant.trial.as_mut());
        let Some(trial) = trial.filter(|trial| trial.assignment == *assignment && trial.result.is_none()) else {
            return;
        };
        trial.result = Some(result.clone());
        if let (Err(why), Some(partner), None) = (result, trial.partner.clone(), &trial.abandoned)
            && let Some(theirs) = self.participants.get_mut(&partner).and_then(|participant| participant.trial.as_mut())
        {
            theirs.abandoned = Some(why.clone());
        }
    }

    pub fn is_between_passes(&self) -> bool {
        self.participants
            .values()
            .all(|participant| participant.trial.as_ref().is_none_or(|trial| trial.result.is_some()))
    }

    /// Closes the last pass, and begins another with the seats that `assign` gives each group. Returns false if no
    /// further pass is needed.
    pub fn next_pass(&mut self, assign: impl Fn(&[PodName]) -> Vec<Assignment>) -> bool {
        for pod in Vec::from_iter(self.pods().cloned()) {
            let trial = self.participants.get_mut(&pod).and_then(|participant| participant.trial.take());
            let Some(Trial { partner, result: Some(result), abandoned, .. }) = trial else { continue };
            if partner.as_ref().is_none_or(|partner| self.has(partner)) {
                self.can_be_passed |= result.is_ok();
                let result = abandoned.map_or(result, Err);
                self.participants.entry(pod).and_modify(|participant| participant.results.push((partner, result)));
            }
        }

        self.passes += 1;
        let groups = if self.passes <= MAX_PASSES { self.groups() } else { Vec::new() };
        for group in &groups {
            for (pod, assignment) in group.iter().zip(assign(group)) {
                let partner = group.iter().find(|other| *other != pod).cloned();
                let trial = Trial { assignment, partner, result: None, abandoned: None };
                self.participants.entry(pod.clone()).and_modify(|participant| participant.trial = Some(trial));
            }
        }
        !groups.is_empty()
    }

    pub fn verdicts(&self) -> Vec<(PodName, Verdict)> {
        let median = self.median();
        let is_faulty = |pod: &PodName| self.participants.get(pod).is_some_and(|it| self.fault(it).is_some());
        let is_unexplained = |(partner, _): &(Option<&PodName>, &str)| !partner.is_some_and(is_faulty);
        let verdict = |participant: &Participant| match (
            self.fault(participant),
            participant.times().min(),
            participant.failures().find(is_unexplained),
        ) {
            (Some(why), ..) => Verdict::Faulty(why.into()),
            (_, Some(best), _) if is_slow(best, median) && participant.times().count() > 1 => {
                Verdict::Slow(format!("its health check took {} ms, and the median {} ms", best / 1000, median / 1000))
            }
            (_, None, Some((_, why))) => Verdict::Unclear(why.into()),
            _ => Verdict::Good,
        };
        self.participants.iter().map(|(pod, participant)| (pod.clone(), verdict(participant))).collect()
    }

    /// Each pod that is in doubt, with the partner that will tell most about it: a new one, and the fastest.
    fn groups(&self) -> Vec<Vec<PodName>> {
        let median = self.median();
        let is_alone = self.participants.len() == 1;
        let is_in_doubt = |participant: &Participant| match participant.times().min() {
            Some(best) => is_slow(best, median) && participant.times().count() < 2,
            None if is_alone => {
                participant.results.len() == participant.failures().count() && participant.results.len() < 2
            }
            None => true,
        };
        let mut free =
            Vec::from_iter(self.participants.iter().filter(|(_, participant)| self.fault(participant).is_none()));
        free.sort_by_key(|(_, participant)| participant.times().min().unwrap_or(u32::MAX));

        let mut groups = Vec::new();
        while let Some(at) = free.iter().rposition(|(_, participant)| is_in_doubt(participant)) {
            let (pod, participant) = free.remove(at);
            let is_new =
                |other: &PodName| participant.results.iter().all(|(partner, _)| partner.as_ref() != Some(other));
            let partner = free.iter().position(|(other, _)| is_new(other));
            let partner = partner.or_else(|| free.iter().position(|(_, other)| other.has_passed_in_a_pair()));
            groups.push([pod].into_iter().chain(partner.map(|at| free.remove(at).0)).cloned().collect());
        }
        groups
    }

    /// Why `participant` is at fault, if it is.
    fn fault<'a>(&self, participant: &'a Participant) -> Option<&'a str> {
        let is_its_own = |partner: Option<&PodName>| match partner {
            Some(partner) => self.participants.get(partner).is_some_and(Participant::has_passed_in_a_pair),
            None => self.can_be_passed,
        };
        let (_, why) = participant.failures().find(|(partner, _)| is_its_own(*partner))?;
        (!participant.has_passed_in_a_pair() && participant.failures().count() > 1).then_some(why)
    }

    fn median(&self) -> u32 {
        let mut times = Vec::from_iter(self.participants.values().filter_map(|participant| participant.times().min()));
        times.sort();
        times.get(times.len().saturating_sub(1) / 2).copied().unwrap_or_default()
    }
}

impl Participant {
    /// The times of its trials in pairs only, since a trial alone leaves the network out.
    fn times(&self) -> impl Iterator<Item = u32> {
        self.results.iter().filter_map(|(partner, result)| partner.as_ref().and(result.as_ref().ok().copied()))
    }

    fn failures(&self) -> impl Iterator<Item = (Option<&PodName>, &str)> {
        self.results.iter().filter_map(|(partner, result)| Some((partner.as_ref(), result.as_ref().err()?.as_str())))
    }

    fn has_passed_in_a_pair(&self) -> bool {
        self.times().next().is_some()
    }
}

fn is_slow(time: u32, median: u32) -> bool {
    time > median.saturating_add(median.max(MARGIN_MICROSECONDS))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coordinator::tests::harness::assignment;

    /// Checks pods that are `g`ood, `s`low, `b`roken, or cut off from the `n`etwork, and spells their verdicts.
    fn verdicts_of(pods: &str, can_be_passed: bool) -> String {
        let names = pods.chars().enumerate().map(|(index, kind)| format!("{index}{kind}").as_str().into());
        let mut check = HealthCheck::new(0, names, can_be_passed);
        while check.next_pass(|group| vec![assignment(0, 1); group.len()]) {
            for pod in Vec::from_iter(check.pods().cloned()) {
                let Some(Trial { assignment, partner, .. }) = check.participants[&pod].trial.clone() else { continue };
                let has = |kind| [Some(&pod), partner.as_ref()].iter().flatten().any(|it| it.as_str().ends_with(kind));
                let result = match has('b') || (has('n') && partner.is_some()) {
                    true => Err(String::new()),
                    false => Ok(if has('s') { 500_000 } else { 100_000 }),
                };
                check.record(&pod, &HealthCheckResult { assignment, result });
            }
            assert!(check.is_between_passes());
        }
        let letter = |(_, verdict)| match verdict {
            Verdict::Good => 'g',
            Verdict::Slow(_) => 's',
            Verdict::Faulty(_) => 'F',
            Verdict::Unclear(_) => '?',
        };
        check.verdicts().into_iter().map(letter).collect()
    }

    #[test]
    fn one_bad_pod_is_found_in_any_place_and_its_partners_are_cleared() {
        for (size, kind, verdict) in
            (2..9).flat_map(|size| [(size, "b", "F"), (size + 1, "n", "F"), (size + 2, "s", "s")])
        {
            for place in 0..size.min(9) {
                let with = |letter| ["g".repeat(place), "g".repeat(size - place - 1)].join(letter);
                assert_eq!(verdicts_of(&with(kind), false), with(verdict), "{}", with(kind));
            }
        }
        assert_eq!(verdicts_of("bbggsggn", false), "FFggsggF");
    }

    #[test]
    fn nobody_is_blamed_for_what_all_have_in_common() {
        assert_eq!(
            ["bbbb", "gn", "b", "ssss", "g"].map(|pods| verdicts_of(pods, false)),
            ["????", "??", "?", "gggg", "g"]
        );
        assert_eq!(verdicts_of("b", true), "F");
    }
}
