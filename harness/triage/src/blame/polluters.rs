//! Finds the few tests among many that make another test fail.

use crate::error::Result;

/// Returns earlier tests, in order, after which a test fails, and of which none can be left out.
/// The test must pass alone, and fail after all of `earlier`. `fails` runs some of them before it.
///
/// One polluter takes about log2(n) runs, which together have about n tests. Several take that
/// many runs more for each.
pub fn find_polluters<T: Clone + PartialEq>(
    earlier: &[T],
    mut fails: impl FnMut(&[T]) -> Result<bool>,
) -> Result<Vec<T>> {
    let (failing, guess) = narrow(earlier, &mut fails)?;
    if failing.len() == 1 || fails(guess)? {
        return Ok(guess.to_vec());
    }
    // The last test of the shortest failing prefix is needed. The others are before it.
    let (mut needed, mut rest) = (Vec::new(), failing);
    while !rest.is_empty() {
        let (mut passing, mut failing) = (0, rest.len());
        while failing - passing > 1 {
            let middle = passing.midpoint(failing);
            match fails(&[&rest[..middle], &needed].concat())? {
                true => failing = middle,
                false => passing = middle,
            }
        }
        needed.insert(0, rest[passing].clone());
        rest = &rest[..passing];
        if !rest.is_empty() && fails(&needed)? {
            break;
        }
    }
    // A test that cleans up after a polluter can make another one look needed.
    for test in needed.clone().iter().skip(1) {
        let others = Vec::from_iter(needed.iter().filter(|other| *other != test).cloned());
        if fails(&others)? {
            needed = others;
        }
    }
    Ok(needed)
}

/// Halves `tests` down to one, on the assumption that a single test causes the failure. Returns
/// the fewest that were seen to cause it, and that one, which may not have run by itself.
fn narrow<T>(tests: &[T], mut fails: impl FnMut(&[T]) -> Result<bool>) -> Result<(&[T], &[T])> {
    let (mut failing, mut guess) = (tests, tests);
    while guess.len() > 1 {
        // The later half is nearer to the test, so its effects are less likely to be undone.
        let (first, second) = guess.split_at(guess.len() / 2);
        (failing, guess) = if fails(second)? { (second, second) } else { (failing, first) };
    }
    Ok((failing, guess))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The answer, and the number of runs.
    fn search(count: usize, fails: impl Fn(&[usize]) -> bool) -> (Vec<usize>, usize) {
        let mut runs = 0;
        let counted = |tests: &[usize]| {
            runs += 1;
            assert!(tests.is_sorted());
            Ok(fails(tests))
        };
        (find_polluters(&Vec::from_iter(0..count), counted).unwrap(), runs)
    }

    #[test]
    fn one_polluter_among_a_thousand_takes_eleven_runs_wherever_it_is() {
        for polluter in 0..1000 {
            let (found, runs) = search(1000, |tests| tests.contains(&polluter));
            assert!(found == [polluter] && runs <= 11, "{polluter}: {found:?} in {runs}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn tests_that_pollute_only_together_are_all_found(
            polluters in prop::collection::btree_set(0..1000usize, 2..5),
        ) {
            let (found, runs) =
                search(1000, |tests| polluters.iter().all(|polluter| tests.contains(polluter)));
            prop_assert!(runs <= 11 + 12 * polluters.len(), "{runs}");
            prop_assert_eq!(found, Vec::from_iter(polluters));
        }

        #[test]
        fn tests_that_clean_up_do_not_hide_the_polluter(
            roles in prop::collection::vec(0..12u8, 1..200),
        ) {
            // Role 0 pollutes and role 1 cleans up.
            let fails = |tests: &[usize]| {
                tests.iter().map(|test| roles[*test]).rfind(|role| *role < 2) == Some(0)
            };
            if fails(&Vec::from_iter(0..roles.len())) {
                let (found, _) = search(roles.len(), fails);
                prop_assert!(found.len() == 1 && fails(&found), "{found:?}");
            }
        }
    }
}
