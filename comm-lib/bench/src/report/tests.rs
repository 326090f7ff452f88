use super::*;
use crate::operation::Operation;
use crate::point::{InitTime, Mode, Point, ProductSample, ProductTimes};
use crate::record::Outcome;
use crate::route::Route;
use crate::setup::{BufferKind, Datatype};

/// Through JSON, as from a saved file.
fn record(side: Side, setting: &str, outcome: Outcome) -> Record {
    let line = serde_json::to_string(&Record { side, setting: setting.into(), outcome }).unwrap();
    serde_json::from_str(&line).unwrap()
}

fn point(side: Side, setting: &str, bytes: usize, microseconds: f64) -> Record {
    let point = Point {
        version: 1,
        operation: Operation::AllReduce,
        datatype: Default::default(),
        buffers: Default::default(),
        gpu: "GPU".into(),
        ranks: 2,
        processes: false,
        bytes,
        mode: Mode::Graph,
        microseconds,
        samples: vec![microseconds],
        calls: 50,
        traffic_bytes: 4 * bytes,
        copy_gb_per_second: 2000.0,
    };
    record(side, setting, Outcome::Point(point))
}

fn pair(bytes: usize, ours: f64, peer: f64) -> Vec<Record> {
    vec![point(Side::Ours, "", bytes, ours), point(Side::Peer, "NCCL_MAX_CTAS=16", bytes, peer)]
}

fn edited(mut record: Record, edit: impl FnOnce(&mut Point)) -> Record {
    let Outcome::Point(point) = &mut record.outcome else { unreachable!() };
    edit(point);
    record
}

fn on_windows(record: Record) -> Record {
    edited(record, |point| point.buffers = BufferKind::Windows)
}

/// Each sample is the product's end, and the end of both.
fn product(side: Side, setting: &str, samples: &[(f64, f64)]) -> Record {
    let sample = |&(beside, both): &(f64, f64)| ProductSample { alone: 100.0, beside, both };
    let product_samples = samples.iter().map(sample).collect();
    let times = ProductTimes { gpu: "GPU".into(), ranks: 2, bytes: 1024, product_samples };
    record(side, setting, Outcome::Product(times))
}

fn ratios(records: &[Record]) -> Vec<f64> {
    Results::new(records).ratios().collect()
}

fn assert_prints(records: &[Record], lines: &[&str]) {
    let text = tables::render(&Results::new(records), false);
    for line in lines {
        assert!(text.lines().any(|printed| printed == *line), "{line} is not in\n{text}");
    }
}

#[test]
fn the_summary_is_worked_out_from_the_peers_best_points() {
    let mut records = [pair(1024, 2.0, 16.0), pair(1_000_000, 4.0, 9.0)].concat();
    records.push(point(Side::Peer, "NCCL_MAX_CTAS=8", 1024, 17.0));
    records.push(point(Side::Peer, "NCCL_MAX_CTAS=8", 1_000_000, 8.0));
    let lines = [
        "| all_reduce | 4.00 | 2.00 | 1000000 B, 2 ranks | none | none | none | 50% |",
        "| 1 KiB | 2.0 | 16.0 (16) | 8.00 |",
        "| 1000000 B | 4.0 | 8.0 (8) | 2.00 |",
        "1000000 B: 2 ranks 1000 GB/s, 50% of a copy's 2000.",
    ];
    assert_prints(&records, &lines);
}

#[test]
fn a_point_that_the_peer_lacks_is_shown_and_not_counted() {
    let mut records = pair(1024, 2.0, 6.0);
    records.push(point(Side::Ours, "", 4096, 5.0));
    let summary =
        "| all_reduce | 3.00 (1 missing) | 3.00 | 1 KiB, 2 ranks | none | none | none | 0% |";
    assert_prints(&records, &[summary, "| 4 KiB | 5.0 | none | none |"]);
}

#[test]
fn a_later_point_replaces_an_earlier_one() {
    let records = [pair(1024, 1.0, 1.0), pair(1024, 2.0, 6.0)].concat();
    assert_prints(&records, &["| 1 KiB | 2.0 | 6.0 (16) | 3.00 |"]);
}

#[test]
fn processes_stay_out_of_the_summary() {
    let between_processes = |record| edited(record, |point| point.processes = true);
    let mut records = Vec::from_iter(pair(1024, 1.0, 100.0).into_iter().map(between_processes));
    records.extend(pair(1024, 2.0, 6.0));
    let summary = "| all_reduce | 3.00 | 3.00 | 1 KiB, 2 ranks | none | none | none | 0% |";
    assert_prints(&records, &[summary, "| 1 KiB | 1.0 | 100.0 (16) | 100.00 |"]);
}

#[test]
fn init_times_are_medians() {
    let times = [(Side::Ours, 90.0), (Side::Ours, 10.0), (Side::Ours, 20.0), (Side::Peer, 50.0)];
    let records = times.map(|(side, init_milliseconds)| {
        record(side, "", Outcome::Init(InitTime { ranks: 4, init_milliseconds }))
    });
    assert_prints(&records, &["| 4 ranks | 20.0 | 50.0 | 2.50 |"]);
}

#[test]
fn protocols_stand_side_by_side() {
    let records = [("NCCL_PROTO=Simple", 2.0), ("NCCL_PROTO=LL", 3.0)]
        .map(|(setting, time)| point(Side::Protocol, setting, 256, time));
    assert_prints(&records, &["| 256 B | 3.00 | none | **2.00** |"]);
}

#[test]
fn a_slow_point_or_our_own_failure_does_not_pass() {
    let verdict = |records: &[Record]| passes(&Results::new(records)).ok();
    let with_failure = |side| {
        let failure = record(side, "", Outcome::Failure { failure: "stalled".into() });
        [pair(1024, 1.0, 2.0), vec![failure]].concat()
    };
    assert_eq!(verdict(&pair(1024, 100.0, 95.0)), Some(true));
    assert_eq!(verdict(&pair(1024, 100.0, 94.0)), Some(false));
    assert_eq!(verdict(&with_failure(Side::Peer)), Some(true));
    assert_eq!(verdict(&with_failure(Side::Ours)), None);
    assert_eq!(verdict(&[point(Side::Ours, "", 1024, 1.0)]), None);
}

#[test]
fn each_route_faces_its_own_kinds_of_the_peers_buffers() {
    let peer = "NCCL_MAX_CTAS=16 NCCL_SYM_CTAS=64";
    let ours = |route: Route, time| point(Side::Ours, route.setting(), 1024, time);
    let records = [
        point(Side::Peer, peer, 1024, 24.0),
        on_windows(point(Side::Peer, peer, 1024, 12.0)),
        ours(Route::Plain, 8.0),
        ours(Route::Unregistered, 12.0),
        on_windows(ours(Route::Windows, 3.0)),
        ours(Route::Threads, 2.0),
    ];
    assert_eq!(ratios(&records), [3.0, 2.0, 4.0, 6.0]);
    assert_prints(&records, &["| 1 KiB | 3.0 | 12.0 (windows, 16, SYM_CTAS=64) | 4.00 |"]);
}

#[test]
fn our_windows_face_the_peers_plain_buffers_where_those_are_faster() {
    let records = [
        point(Side::Peer, "", 1024, 6.0),
        on_windows(point(Side::Peer, "", 1024, 9.0)),
        on_windows(point(Side::Ours, Route::Windows.setting(), 1024, 3.0)),
    ];
    assert_eq!(ratios(&records), [2.0]);
}

#[test]
fn datatypes_are_not_mixed() {
    let both = |ours, peer| {
        [point(Side::Ours, Route::Plain.setting(), 1024, ours), point(Side::Peer, "", 1024, peer)]
    };
    let halves = both(4.0, 8.0).map(|one| edited(one, |point| point.datatype = Datatype::Bfloat16));
    assert_eq!(ratios(&[both(1.0, 5.0), halves].concat()), [5.0, 2.0]);
}

#[test]
fn the_share_of_a_copy_is_the_lowest_at_the_largest_size() {
    let mut records = [pair(1024, 2.0, 2.0), pair(1_000_000, 4.0, 4.0)].concat();
    records.push(edited(point(Side::Ours, "", 1_000_000, 5.0), |point| point.mode = Mode::Eager));
    let summary = "| all_reduce | 1.00 | 1.00 | 1 KiB, 2 ranks | none | none | none | 40% |";
    assert_prints(&records, &[summary]);
}

#[test]
fn the_product_faces_the_setting_with_which_both_end_soonest() {
    let records = [
        product(Side::Ours, Route::Plain.setting(), &[(100.0, 200.0), (200.0, 200.0)]),
        product(Side::Peer, "NCCL_MAX_CTAS=2", &[(110.0, 900.0)]),
        product(Side::Peer, "NCCL_MAX_CTAS=16", &[(300.0, 500.0)]),
    ];
    let row =
        "| deployed, 1 KiB, 2 ranks | 100 | 150 | 300 | 2.00 | 200 | 500 | 2.50 | 200 | 300 | 16 |";
    assert_prints(&records, &[row]);
    assert_eq!(ratios(&records), [2.0]);
}

#[test]
fn a_point_saved_without_its_kind_of_buffer_is_plain() {
    let saved = pair(1024, 2.0, 6.0).into_iter().map(|record| {
        let mut line = serde_json::to_value(record).unwrap();
        line.as_object_mut().unwrap().remove("buffers").unwrap();
        serde_json::from_value(line).unwrap()
    });
    assert_prints(&saved.collect::<Vec<_>>(), &["| 1 KiB | 2.0 | 6.0 (16) | 3.00 |"]);
}
