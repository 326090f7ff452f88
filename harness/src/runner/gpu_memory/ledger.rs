//! What each executor thread uses of the GPU's memory, and which may start its test next.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::runner::gpu::nvml::Sample;

/// The rest is left for tests that use more than they did before.
const USABLE_PERCENT: u64 = 80;
/// With this much in use, an allocation has probably failed.
const FULL_PERCENT: u64 = 97;
/// How many tests of a suite start before any has been measured. Each measured one allows one more.
const FIRST_TESTS: u64 = 4;
/// A smaller use that belongs to no known process is the driver's own.
const NOISE: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Demand {
    /// The tests of a group are expected to be alike.
    pub group: usize,
    /// What the test used in earlier runs.
    pub known: Option<u64>,
    /// False if the test has GPUs to itself.
    pub is_sharing: bool,
    /// Whether the test is known to use a shared GPU, and does not only see one.
    pub is_on_gpu: bool,
    pub is_alone: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub peak: Option<u64>,
    /// Whether another test or worker may have had memory of the same GPU meanwhile.
    pub was_shared: bool,
    /// Whether more of the GPU was in use than the ledger hands out.
    pub was_crowded: bool,
    pub was_full: bool,
}

#[derive(Default)]
struct Thread {
    supervisors: Vec<i32>,
    /// What its processes use now. An idle worker may use some too.
    current: u64,
    test: Option<Running>,
    has_worker: bool,
}

struct Running {
    demand: Demand,
    expected: u64,
    usage: Usage,
}

#[derive(Default)]
pub struct Ledger {
    /// 0 without samples.
    total: u64,
    /// What processes outside the run use.
    foreign: u64,
    /// What was in use at the first sample.
    baseline: Option<u64>,
    /// Whether NVML has ever given the pid of a test's process.
    has_own_pids: bool,
    threads: HashMap<usize, Thread>,
    queue: VecDeque<(usize, Demand)>,
    /// For each group, its tests' peaks in ascending order.
    peaks: HashMap<usize, Vec<u64>>,
}

impl Ledger {
    pub fn learn(&mut self, group: usize, bytes: u64) {
        let peaks = self.peaks.entry(group).or_default();
        peaks.insert(peaks.partition_point(|peak| *peak <= bytes), bytes);
    }

    pub fn track(&mut self, thread: usize, supervisor: i32) {
        self.threads
            .values_mut()
            .for_each(|other| other.supervisors.retain(|pid| *pid != supervisor));
        let own = self.threads.entry(thread).or_default();
        own.supervisors.push(supervisor);
        own.has_worker = true;
    }

    /// `find_ancestor` finds the first ancestor of a pid that a predicate accepts.
    pub fn add_sample(
        &mut self,
        sample: &Sample,
        find_ancestor: impl Fn(i32, &dyn Fn(i32) -> bool) -> Option<i32>,
    ) {
        let owners: HashMap<_, _> = self
            .threads
            .iter()
            .flat_map(|(at, it)| it.supervisors.iter().map(|pid| (*pid, *at)))
            .collect();
        let mut uses = HashMap::<usize, u64>::default();
        for (pid, bytes) in &sample.by_pid {
            if let Some(supervisor) = find_ancestor(*pid, &|pid| owners.contains_key(&pid)) {
                *uses.entry(owners[&supervisor]).or_default() += bytes;
            }
        }
        self.has_own_pids |= !uses.is_empty();
        let growth = sample.used.saturating_sub(*self.baseline.get_or_insert(sample.used));
        if !self.has_own_pids && growth > NOISE {
            // Without pids, the tests that run are taken to use equal shares.
            let shares = |(_, it): &(&usize, &Thread)| {
                it.test.as_ref().is_some_and(|test| test.demand.is_sharing)
            };
            let sharing = Vec::from_iter(self.threads.iter().filter(shares).map(|(at, _)| *at));
            uses.extend(sharing.iter().map(|at| (*at, growth / sharing.len() as u64)));
        }
        (self.total, self.foreign) =
            (sample.total, sample.used.saturating_sub(uses.values().sum()));
        for (at, thread) in &mut self.threads {
            thread.current = uses.get(at).copied().unwrap_or(0);
            let Some(Running { usage, demand, .. }) = &mut thread.test else { continue };
            usage.peak = usage.peak.max(
                Some(thread.current)
                    .filter(|it| demand.is_sharing && (*it > 0 || demand.is_on_gpu)),
            );
            usage.was_shared |= demand.is_sharing && uses.keys().any(|other| other != at);
            usage.was_crowded |= sample.used > sample.total / 100 * USABLE_PERCENT;
            usage.was_full |= sample.used > sample.total / 100 * FULL_PERCENT;
        }
    }

    pub fn forget_samples(&mut self) {
        (self.total, self.foreign) = (0, 0);
    }

    fn usable(&self) -> u64 {
        self.total / 100 * USABLE_PERCENT
    }

    /// A new test is expected to need as much as nine in ten of its group's others.
    fn expected(&self, demand: &Demand) -> u64 {
        let peaks = self.peaks.get(&demand.group).map_or(&[][..], Vec::as_slice);
        let usual = peaks.get(peaks.len() * 9 / 10).copied().unwrap_or(0);
        let cautious =
            self.usable().saturating_sub(self.foreign) / (FIRST_TESTS + peaks.len() as u64);
        match demand.known {
            _ if !demand.is_sharing || self.total == 0 => 0,
            Some(known) => known,
            None if demand.is_on_gpu => usual.max(cautious).max(1),
            None => usual,
        }
    }

    fn running(&self) -> impl Iterator<Item = &Running> {
        self.threads.values().filter_map(|thread| thread.test.as_ref())
    }

    pub fn enqueue(&mut self, thread: usize, demand: Demand) {
        // A test that is to run alone is overdue, and those in a row need only one drain.
        let place = if demand.is_alone {
            self.queue.partition_point(|(_, it)| it.is_alone)
        } else {
            self.queue.len()
        };
        self.queue.insert(place, (thread, demand));
        self.threads.entry(thread).or_default();
    }

    /// Tests start in their order, so that small ones cannot keep a large one waiting.
    pub fn may_start(&self, thread: usize) -> bool {
        let Some(&(first, ahead)) = self.queue.front() else { return false };
        let demand =
            self.queue.iter().find(|(own, _)| *own == thread).map_or(ahead, |(_, demand)| *demand);
        if ahead.is_alone || self.running().any(|test| test.demand.is_alone) {
            let is_in_the_way = |(other, _): &(usize, Demand)| self.must_end_worker(*other);
            return first == thread
                && self.running().next().is_none()
                && !self.queue.iter().any(is_in_the_way);
        }
        // A test that has outgrown what was expected of it may grow as much again.
        let claim = |other: &Thread| match &other.test {
            Some(test) => test.expected + 2 * other.current.saturating_sub(test.expected),
            None => other.current,
        };
        let others = self.threads.iter().filter(|(other, _)| **other != thread);
        let claimed = self.foreign + others.map(|(_, other)| claim(other)).sum::<u64>();
        let is_idle = self.running().all(|test| test.expected == 0);
        match self.expected(&demand) {
            0 => true,
            expected => first == thread && (is_idle || claimed + expected <= self.usable()),
        }
    }

    /// Whether a waiting thread's worker may hold memory that a test which is to run alone needs.
    pub fn must_end_worker(&self, thread: usize) -> bool {
        let own = &self.threads[&thread];
        self.queue.front().is_some_and(|(_, first)| first.is_alone)
            && own.has_worker
            && (own.current > 0 || !self.has_own_pids)
    }

    /// A test has run out of memory, perhaps between two samples.
    pub fn note_full(&mut self) {
        self.threads
            .values_mut()
            .filter_map(|it| it.test.as_mut())
            .for_each(|test| test.usage.was_full = true);
    }

    pub fn note_worker_ended(&mut self, thread: usize) {
        self.threads.entry(thread).or_default().has_worker = false;
    }

    pub fn start(&mut self, thread: usize) {
        let place = self.queue.iter().position(|(own, _)| *own == thread);
        let Some((_, demand)) = place.and_then(|place| self.queue.remove(place)) else { return };
        let mut test =
            Running { demand, expected: self.expected(&demand), usage: Usage::default() };
        for other in self.threads.values_mut().filter_map(|other| other.test.as_mut()) {
            let is_shared = other.demand.is_sharing || demand.is_sharing;
            other.usage.was_shared |= is_shared;
            test.usage.was_shared |= is_shared;
        }
        self.threads.entry(thread).or_default().test = Some(test);
    }

    pub fn usage(&self, thread: usize) -> Usage {
        let test = self.threads.get(&thread).and_then(|own| own.test.as_ref());
        let Some(&Running { usage, demand, .. }) = test else { return Usage::default() };
        // A test that only sees the GPU does not fail for its memory.
        let is_user = demand.is_on_gpu || usage.peak.is_some();
        let (was_crowded, was_full) = (usage.was_crowded && is_user, usage.was_full && is_user);
        Usage { was_shared: usage.was_shared && !demand.is_alone, was_crowded, was_full, ..usage }
    }

    pub fn end(&mut self, thread: usize, is_typical: bool) {
        let test = self.threads.get_mut(&thread).and_then(|own| own.test.take());
        if let Some(Running { demand, usage, .. }) =
            test.filter(|test| is_typical && test.demand.known.is_none())
            && let Some(peak) = usage.peak.or(demand.is_on_gpu.then_some(0))
        {
            self.learn(demand.group, peak);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn sample(ledger: &mut Ledger, used: u64, by_pid: &[(i32, u64)]) {
        let sample = Sample { total: 100 * GIB, used, by_pid: by_pid.to_vec() };
        ledger.add_sample(&sample, |pid, is_wanted| Some(pid).filter(|pid| is_wanted(*pid)));
    }

    fn demand(known: Option<u64>, is_alone: bool) -> Demand {
        Demand { group: 0, known, is_sharing: true, is_on_gpu: true, is_alone }
    }

    #[test]
    fn without_pids_the_tests_that_run_get_equal_shares() {
        let mut ledger = Ledger::default();
        sample(&mut ledger, GIB, &[]);
        for thread in 0..2 {
            ledger.enqueue(thread, demand(None, false));
            ledger.start(thread);
        }
        sample(&mut ledger, 21 * GIB, &[(4_000_000, 20 * GIB)]);
        assert_eq!([0, 1].map(|thread| ledger.usage(thread).peak), [Some(10 * GIB); 2]);
    }

    #[test]
    fn on_a_gpu_that_others_have_filled_new_tests_run_one_at_a_time() {
        let mut ledger = Ledger::default();
        sample(&mut ledger, 85 * GIB, &[]);
        (0..2).for_each(|thread| ledger.enqueue(thread, demand(None, false)));
        assert!(ledger.may_start(0));
        ledger.start(0);
        assert!(!ledger.may_start(1));
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn every_test_starts_and_those_that_run_together_fit(
            tests in prop::collection::vec((1..120u64, prop::bool::weighted(0.15)), 1..24),
            foreign in 0..30u64,
        ) {
            let (mut ledger, mut running) = (Ledger::default(), VecDeque::new());
            sample(&mut ledger, foreign * GIB, &[]);
            for (thread, (size, is_alone)) in tests.iter().enumerate() {
                ledger.enqueue(thread, demand(Some(size * GIB), *is_alone));
            }
            while !ledger.queue.is_empty() {
                match ledger.queue.iter().map(|(thread, _)| *thread).find(|thread| ledger.may_start(*thread)) {
                    Some(thread) => {
                        ledger.start(thread);
                        running.push_back(thread);
                        let used: u64 = running.iter().map(|thread| tests[*thread].0).sum();
                        let is_shared_well = foreign + used <= USABLE_PERCENT && !running.iter().any(|thread| tests[*thread].1);
                        prop_assert!(running.len() == 1 || is_shared_well);
                    }
                    None => ledger.end(running.pop_front().expect("a test that can end"), true),
                }
            }
        }
    }
}
