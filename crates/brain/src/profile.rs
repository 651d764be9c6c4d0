//! How long one workload's steps take on one type of device, by size and placement.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// The most sizes that are remembered. Beyond that, the one that was measured longest ago is dropped.
const MAX_POINTS: usize = 64;
/// A size's time is the median of this many of its latest readings.
const READINGS: usize = 5;
/// A reading that is this many times off the estimate is an outlier. It counts only after `CONFIRMATIONS` like it.
const OUTLIER_FACTOR: f64 = 5.0;
const CONFIRMATIONS: usize = 3;
/// No real step is shorter or longer, in seconds.
const PLAUSIBLE: std::ops::RangeInclusive<f64> = 1e-5..=1e5;
/// The prior for the share of a step on one pod that more pods do not shorten.
const PRIOR_SERIAL: f64 = 0.02;
/// The weight of that prior. A measured size has weight 1.
const PRIOR_WEIGHT: f64 = 0.1;
/// The relative error of a measured size, and what each doubling away from one adds.
const NOISE: f64 = 0.02;
const ERROR_PER_DOUBLING: f64 = 0.2;

/// A number of pods, and how many nodes they are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Size {
    pub pods: u32,
    pub nodes: u32,
}

/// What a step is expected to take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The likeliest time.
    pub seconds: f64,
    /// Its likely error, as a share of that time.
    pub uncertainty: f64,
}

/// The step times that have been measured, and a curve through them.
///
/// The curve is `a / pods + b + c * (1 - 1 / nodes)`: work that divides, work that does not, and the network. Real jobs
/// miss it by tens of percent, so it is corrected to pass through every measured size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Profile {
    /// The one that was measured longest ago is first.
    points: Vec<Point>,
    coefficients: [f64; 3],
    /// For each measured size, in order: the logarithm of the ratio of its time to the curve's.
    residuals: Vec<(Size, f64)>,
}

/// Pods, nodes and seconds, for each size that is trusted.
type Stored = Vec<(u32, u32, f64)>;

#[derive(Clone, Debug)]
struct Point {
    size: Size,
    readings: VecDeque<f64>,
    is_trusted: bool,
}

impl Profile {
    /// Adds a step time. Invalid ones are discarded, and an outlier counts only once others confirm it.
    pub fn record(&mut self, size: Size, seconds: f64) {
        if !PLAUSIBLE.contains(&seconds) || !size.is_possible() {
            return;
        }
        let is_near = |other: f64| are_near(seconds, other);
        let is_expected = self.estimate(size).is_none_or(|estimate| is_near(estimate.seconds));
        let known = self.points.iter().position(|point| point.size == size).map(|index| self.points.remove(index));
        let mut point = known.unwrap_or(Point { size, readings: VecDeque::new(), is_trusted: false });
        point.readings.push_back(seconds);
        point.readings.drain(..point.readings.len().saturating_sub(READINGS));
        let is_confirmed = point.readings.iter().filter(|&&other| is_near(other)).count() >= CONFIRMATIONS;
        if is_expected || is_confirmed {
            point.readings.retain(|&other| is_near(other));
            point.is_trusted = true;
        }
        self.points.drain(..(self.points.len() + 1).saturating_sub(MAX_POINTS));
        self.points.push(point);
        if is_expected || is_confirmed {
            self.fit();
        }
    }

    /// `None` until something has been measured.
    pub fn estimate(&self, size: Size) -> Option<Estimate> {
        if !size.is_possible() {
            return None;
        }
        let doublings = |other: Size| (f64::from(size.pods) / f64::from(other.pods)).log2().abs();
        let above = self.residuals.partition_point(|(measured, _)| *measured < size);
        let (distance, residual) =
            match (above.checked_sub(1).map(|index| self.residuals[index]), self.residuals.get(above)) {
                (_, Some(&(measured, residual))) if measured.pods == size.pods => (0.0, residual),
                (Some((low, low_residual)), Some(&(high, high_residual))) => {
                    let down = doublings(low);
                    let up = doublings(high);
                    (down.min(up), (low_residual * up + high_residual * down) / (down + up))
                }
                (Some((nearest, residual)), None) | (None, Some(&(nearest, residual))) => {
                    (doublings(nearest), residual)
                }
                (None, None) => return None,
            };
        Some(Estimate {
            seconds: self.curve(size) * residual.exp(),
            uncertainty: NOISE + ERROR_PER_DOUBLING * distance,
        })
    }

    /// The most pods that a step has been timed on.
    pub fn largest_measured(&self) -> Option<u32> {
        self.residuals.last().map(|(size, _)| size.pods)
    }

    /// Whether a step has been timed on this many pods.
    pub fn has_measured(&self, pods: u32) -> bool {
        self.residuals.binary_search_by_key(&pods, |(size, _)| size.pods).is_ok()
    }

    fn curve(&self, size: Size) -> f64 {
        dot(terms(size), self.coefficients)
    }

    /// Non-negative least squares of the relative errors, one coefficient at a time.
    fn fit(&mut self) {
        let trusted = self.points.iter().filter(|point| point.is_trusted);
        let mut measured = Vec::from_iter(trusted.map(|point| (point.size, point.median())));
        measured.sort_by_key(|(size, _)| *size);
        let mut rows =
            Vec::from_iter(measured.iter().map(|&(size, seconds)| (terms(size).map(|it| it / seconds), 1.0)));
        let (smallest, seconds) = measured[0];
        let alone = seconds / (1.0 / f64::from(smallest.pods) + PRIOR_SERIAL);
        let pull = PRIOR_WEIGHT / seconds;
        rows.extend([[0.0, pull, 0.0], [0.0, 0.0, pull]].map(|row| (row, pull * alone * PRIOR_SERIAL / 2.0)));

        let mut coefficients = [alone, 0.0, 0.0];
        for index in (0..3).cycle().take(300) {
            let slope: f64 = rows.iter().map(|&(row, wanted)| row[index] * (wanted - dot(row, coefficients))).sum();
            let curvature: f64 = rows.iter().map(|(row, _)| row[index].powi(2)).sum();
            coefficients[index] = (coefficients[index] + slope / curvature).max(alone * 1e-9);
        }
        self.coefficients = coefficients;
        self.residuals = measured.iter().map(|&(size, seconds)| (size, (seconds / self.curve(size)).ln())).collect();
    }
}

impl From<Profile> for Stored {
    fn from(profile: Profile) -> Self {
        let trusted = profile.points.iter().filter(|point| point.is_trusted);
        trusted.map(|point| (point.size.pods, point.size.nodes, point.median())).collect()
    }
}

impl From<Stored> for Profile {
    fn from(stored: Stored) -> Self {
        let mut profile = Self::default();
        for (pods, nodes, seconds) in stored.into_iter().take(MAX_POINTS) {
            let size = Size { pods, nodes };
            if size.is_possible() && PLAUSIBLE.contains(&seconds) && profile.points.iter().all(|it| it.size != size) {
                profile.points.push(Point { size, readings: [seconds].into(), is_trusted: true });
            }
        }
        if !profile.points.is_empty() {
            profile.fit();
        }
        profile
    }
}

impl Size {
    fn is_possible(self) -> bool {
        (1..=self.pods).contains(&self.nodes)
    }
}

impl Point {
    /// The median of the readings that agree with the earliest, which is the trusted one.
    fn median(&self) -> f64 {
        let mut readings = Vec::from_iter(self.readings.iter().copied().filter(|&it| are_near(it, self.readings[0])));
        readings.sort_by(f64::total_cmp);
        readings[readings.len() / 2]
    }
}

fn are_near(one: f64, other: f64) -> bool {
    (one / other).ln().abs() < OUTLIER_FACTOR.ln()
}

fn terms(Size { pods, nodes }: Size) -> [f64; 3] {
    [1.0 / f64::from(pods), 1.0, 1.0 - 1.0 / f64::from(nodes)]
}

fn dot(one: [f64; 3], other: [f64; 3]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(pods: u32) -> Size {
        Size { pods, nodes: pods.div_ceil(4) }
    }

    fn seconds(profile: &Profile, pods: u32) -> f64 {
        (profile.estimate(size(pods)).unwrap().seconds * 1000.0).round() / 1000.0
    }

    #[test]
    fn measured_sizes_stand_and_others_are_less_certain_the_further_they_are() {
        let mut profile = Profile::default();
        assert_eq!(profile.estimate(size(1)), None);
        let truth = |pods: u32| 8.0 / f64::from(pods) + 0.1 + 0.4 * (1.0 - 1.0 / f64::from(size(pods).nodes));
        [1, 4, 16].into_iter().for_each(|pods| profile.record(size(pods), truth(pods)));
        assert!([2, 8, 32].iter().all(|&pods| (seconds(&profile, pods) / truth(pods) - 1.0).abs() < 0.05));
        let spread = profile.estimate(Size { pods: 4, nodes: 4 }).unwrap();
        assert!(spread.seconds > seconds(&profile, 4));

        profile.record(size(8), 3.0);
        assert_eq!([4, 8].map(|pods| seconds(&profile, pods)), [2.1, 3.0]);
        assert!([16, 20, 64].map(|pods| profile.estimate(size(pods)).unwrap().uncertainty).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn absurd_readings_change_nothing_and_surprising_ones_only_when_they_last() {
        let mut profile = Profile::default();
        profile.record(size(2), 1.0);
        let before = seconds(&profile, 4);
        for reading in [f64::NAN, 0.0, -1.0, f64::INFINITY, 3e9, 0.001, 900.0] {
            [2, 4].into_iter().for_each(|pods| profile.record(size(pods), reading));
            profile.record(size(0), 1.0);
        }
        assert_eq!([2, 4].map(|pods| seconds(&profile, pods)), [1.0, before]);
        assert!(!profile.has_measured(4));

        (0..CONFIRMATIONS).for_each(|_| profile.record(size(2), 20.0));
        assert_eq!(seconds(&profile, 2), 20.0);
    }
}
