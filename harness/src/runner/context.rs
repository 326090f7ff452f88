//! What all parts of a run share.

use std::path::PathBuf;

use super::event_sink::EventSink;
use super::gpu::GpuUnavailable;
use super::node::Node;
use super::pack::Pack;
use super::provenance::Provenance;
use super::scratch::Scratch;
use super::settings::Settings;
use crate::config::request::{Request, Selection};
use crate::config::{Config, Gpus, Hardware, Suite, Variant};
use harness_triage::evaluate::Expectations;
use harness_triage::model::{Facts, LeftOut};

pub struct Context<'a> {
    pub config: &'a Config,
    pub request: &'a Request,
    pub expectations: &'a Expectations<'a>,
    pub pack: Option<Pack>,
    pub provenance: Provenance<'a>,
    /// The run directory.
    pub dir: PathBuf,
    pub scratch: Scratch,
    pub node: Node,
    pub sink: EventSink,
    /// The number of CPU slots.
    pub jobs: usize,
    /// The suites of which only some variants run. A test may exist only in the other variants.
    pub partial_suites: Vec<String>,
}

impl Context<'_> {
    /// The facts that every suite has.
    pub fn facts(&self) -> Facts {
        let mut facts = self.node.facts.clone();
        facts.extend(self.pack.as_ref().map(|_| ("prebuilt".into(), "true".into())));
        facts.extend(self.request.facts.clone());
        facts
    }

    pub fn has_all_variants(&self, suite: &Suite) -> bool {
        !self.partial_suites.iter().any(|name| name == suite.name())
    }

    /// Records which variants run.
    pub fn set_variants(&mut self, variants: &[Variant]) {
        let covers = |chosen: &Variant, written: &Variant| {
            chosen.suite.name() == written.suite.name()
                && written.values.iter().all(|(name, value)| chosen.values[name] == *value)
        };
        let runs = |written: &Variant| variants.iter().any(|chosen| covers(chosen, written));
        let partial = self.config.suites.iter().filter(|suite| !suite.variants().iter().all(runs));
        self.partial_suites = partial.map(|suite| suite.name().to_owned()).collect();
    }

    pub fn is_optional(&self, suite: &Suite) -> bool {
        let Selection { require, virtual_gpus, libraries, source, .. } = &self.request.selection;
        let is_asked_for = require.contains(&Hardware::Gpu)
            || virtual_gpus.is_some()
            || suite.library.is_some() && !libraries.is_empty()
            || suite.source.is_some() && source.is_some();
        suite.optional && !is_asked_for
    }

    /// How many GPUs the variant gets. This precedes set-up, so facts from commands are ignored.
    pub fn hardware_for(&self, variant: &Variant) -> Result<usize, GpuUnavailable> {
        let mut facts = self.node.facts.clone();
        facts.extend(variant.written_facts());
        facts.extend(self.request.facts.clone());
        facts.extend(variant.values.clone());
        let granted = self.node.grant(Settings::of(variant.suite, &facts, None).gpus)?;
        // Every suite is shown the virtual GPUs, so they must exist.
        self.node.grant(self.request.selection.virtual_gpus.map(|_| Gpus::All)).and(Ok(granted))
    }

    /// Removes the optional variants whose hardware is missing.
    pub fn leave_out(&mut self, variants: &mut Vec<Variant>) -> Vec<LeftOut> {
        let mut left_out = Vec::new();
        variants.retain(|variant| match self.hardware_for(variant) {
            Err(missing) if !missing.is_unhealthy && self.is_optional(variant.suite) => {
                left_out.push(LeftOut { suite: variant.label.clone(), reason: missing.reason });
                false
            }
            _ => true,
        });
        self.set_variants(variants);
        left_out
    }
}
