//! The order of the tests, if an option or a trial of `blame` sets it.

use super::plan::SuitePlan;
use crate::config::request::Request;
use harness_triage::known::key;
use harness_triage::model::mask_id;
use harness_triage::text::digest;

/// Each listed test's place, with the lowest first. `None` if the schedule may choose.
pub fn places(request: &Request, plan: &SuitePlan) -> Option<Vec<u64>> {
    let (label, tests) = (&plan.session.variant.label, &plan.listing.tests);
    let ids = tests.iter().map(|test| mask_id(&test.id));
    // A fixture that is not named goes first, as far as its dependencies let it.
    let after_fixtures = |place: Option<usize>| place.map_or(0, |place| place as u64 + 1);
    if let Some(trial) = request.exact_trial() {
        Some(ids.map(|id| after_fixtures(trial.place_of(label, &id))).collect())
    } else if request.order.is_given() {
        let place = |id: &_| request.selection.tests.iter().position(|key| key::selects(key, id));
        let places = ids.zip(tests).map(|(id, test)| place(&test.id).or_else(|| place(&id)));
        Some(places.map(after_fixtures).collect())
    } else {
        // With a hash, two tests have the same order in every selection that has both.
        let seed = request.order.seed()?.to_string();
        let hash = |parts: [&str; 4]| u64::from_str_radix(&digest(parts), 16).expect("a hash");
        Some(ids.map(|id| hash([&seed, label, &id.classname, &id.name])).collect())
    }
}
