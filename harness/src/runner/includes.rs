//! Finds `include` patterns that match no test, since a renamed test silently leaves its scope.

use super::adapters::pytest::module_may_match;
use super::context::Context;
use super::plan::SuitePlan;
use super::selection::{Selected, matches_any_test};
use crate::config::TestPattern;
use harness_triage::model::{GapKind, TestId};

/// Records a gap for each pattern that matches no test in any variant of its suite.
/// `skipped_modules` gives the pytest modules that skipped themselves, each with its suite's label.
pub fn check(
    context: &Context,
    selected: &Selected,
    plans: &[SuitePlan],
    skipped_modules: impl FnOnce() -> Vec<(String, TestId)>,
) {
    if context.request.selection.is_narrowed() {
        return;
    }
    let skipped_modules = std::cell::LazyCell::new(skipped_modules);
    for suite in context.config.suites.iter().filter(|suite| context.has_all_variants(suite)) {
        let listed: Vec<_> =
            plans.iter().filter(|plan| plan.session.suite.name() == suite.name()).collect();
        let planned =
            selected.variants.iter().filter(|variant| variant.suite.name() == suite.name());
        // A variant that could not be listed has a gap already.
        if listed.is_empty() || listed.len() < planned.count() {
            continue;
        }
        let may_match = |pattern: &TestPattern, plan: &SuitePlan| {
            let label = &plan.session.variant.label;
            let skipped = || skipped_modules.iter().filter(|(suite, _)| suite == label);
            matches_any_test(pattern, &plan.listing)
                || skipped().any(|(_, module)| module_may_match(pattern, module, &plan.session))
        };
        let scope = suite.scope.get(&selected.scope);
        for pattern in scope.iter().flat_map(|scope| scope.include.iter().flatten()) {
            if !listed.iter().any(|plan| may_match(pattern, plan)) {
                let text = format!(
                    "the scope {} includes {:?}, which matches no test; mend the pattern, or move it \
                     to `include_if_present` if only some machines have its tests",
                    selected.scope, pattern.text
                );
                listed[0].session.transient_problem(GapKind::Config.gap(text));
            }
        }
    }
}
