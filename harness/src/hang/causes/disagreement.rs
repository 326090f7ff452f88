//! Calls whose arguments do not fit together.

use super::line::{Line, Topic, group_ranks};
use crate::hang::job::{Collective, Communicator, Job, UnequalMessage, numbered};
use crate::preload::layout::Signature;

const MAX_VARIANTS: usize = 4;

pub fn lines(job: &Job, communicator: &Communicator) -> impl Iterator<Item = Line> + use<> {
    let message =
        communicator.unequal_message.as_ref().map(|message| of_message(job, communicator, message));
    of_collective(job, communicator).into_iter().chain(message)
}

fn of_collective(job: &Job, communicator: &Communicator) -> Option<Line> {
    let all =
        || communicator.ranks.iter().filter_map(|(number, rank)| Some((rank.disputed?, *number)));
    let by_number = group_ranks(all().map(|(call, rank)| (call.number, rank)));
    let call_of = |rank: &u32| communicator.ranks[rank].disputed.expect("chosen for it");
    let variants_among = |(_, ranks): &(u64, Vec<u32>)| {
        let key = |call: Collective| (call.history, call.signature.essence());
        Some(group_ranks(ranks.iter().map(|rank| (key(call_of(rank)), *rank))))
            .filter(|all| all.len() > 1)
    };
    let variants = by_number
        .iter()
        .filter_map(variants_among)
        .min_by_key(|all| call_of(&all[0].1[0]).number)?;
    let calls = Vec::from_iter(variants.iter().map(|(_, ranks)| call_of(&ranks[0])));
    let names = |ranks: &[u32]| job.name(communicator, ranks.iter().copied()).to_string();
    let (odd, number) = (names(&variants[0].1), calls[0].number);
    let line = |summary| {
        let reporters = variants.iter().flat_map(|(_, ranks)| ranks).copied();
        Line::new(Topic::Disagreement, summary).of(job, communicator, reporters)
    };
    // The ring no longer has the first call that differs.
    if calls.iter().any(|call| call.history != calls[0].history) {
        return Some(
            line("ranks disagree on a collective that is too old to be in their notes".into())
                .with_detail(&format!("{odd} and the others differ before #{number}")),
        );
    }
    let signatures = Vec::from_iter(calls.iter().map(|call| call.signature));
    let mut summary = format!("{odd} called {}", difference(&signatures, 0, number));
    for (index, (_, ranks)) in variants.iter().enumerate().skip(1) {
        let is_rest = variants.len() == 2
            && ranks.len() > variants[0].1.len()
            && ranks.len() + variants[0].1.len() == communicator.size as usize;
        if index + 1 < variants.len() && index + 1 >= MAX_VARIANTS {
            continue;
        }
        let who = if is_rest { "the others".into() } else { names(ranks) };
        summary += &format!(", {who} {}", difference(&signatures, index, number));
    }
    Some(line(summary))
}

/// What sets the call at `index` apart. The first also has the operation, and the unit.
fn difference(all: &[Signature], index: usize, number: u64) -> String {
    let differ = |part: fn(&Signature) -> u64| all.iter().any(|other| part(other) != part(&all[0]));
    let (own, name) = (&all[index], numbered(all[index].operation.name(), number));
    if differ(|call| call.operation as u64) {
        return name;
    }
    let amount = match (differ(|call| call.count), differ(|call| call.datatype.into())) {
        (true, true) => Some(format!("{} x {}", own.count, own.datatype_name())),
        (true, false) if index == 0 => {
            Some(harness_triage::text::counted(own.count as usize, "element"))
        }
        (true, false) => Some(own.count.to_string()),
        (false, true) => Some(own.datatype_name()),
        (false, false) => None,
    };
    let reduction = differ(|call| call.reduction.into()).then(|| own.reduction_name().to_owned());
    let root = differ(|call| call.rank.into()).then(|| format!("root {}", own.rank));
    let arguments = Vec::from_iter([amount, reduction, root].into_iter().flatten()).join(" and ");
    if index == 0 { format!("{name} with {arguments}") } else { format!("with {arguments}") }
}

fn of_message(job: &Job, communicator: &Communicator, message: &UnequalMessage) -> Line {
    let UnequalMessage { number, send, recv } = message;
    let [sender, receiver] = [recv.rank, send.rank].map(|rank| job.name(communicator, [rank]));
    let [sent, received] =
        [send, recv].map(|call| format!("{} x {}", call.count, call.datatype_name()));
    let summary = format!(
        "{sender} called send #{number} to {receiver} with {sent}, and {receiver} its recv with {received}"
    );
    Line::new(Topic::Disagreement, summary).of(
        job,
        communicator,
        [recv.rank, send.rank].into_iter(),
    )
}
