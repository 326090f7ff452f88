//! The table of one layout: each library's times, and their ratios to the first's.

use super::crossing::CrossingTime;
use crate::point::{Mode, Point};
use crate::report::markdown::{number, size_name, table};
use crate::setup::name;

pub struct Column {
    pub label: String,
    pub points: Vec<Point>,
}

pub fn render(
    title: String,
    cases: impl Iterator<Item = (Mode, usize)>,
    columns: &[Column],
    crossing: Option<&[CrossingTime]>,
) -> String {
    let first = &columns[0].label;
    let mut header = vec![title, first.clone()];
    for Column { label, .. } in &columns[1..] {
        header.extend([label.clone(), format!("{label} / {first}")]);
    }
    if crossing.is_some() {
        header.extend(["Host".into(), format!("{first} / host")]);
    }
    let ratio = |over: Option<f64>, under: Option<f64>| over.zip(under).map(|(a, b)| a / b);
    let row = |(mode, bytes)| {
        let time = |column: &Column| {
            let point = column.points.iter().find(|it| (it.mode, it.bytes) == (mode, bytes));
            point.map(|point| point.microseconds)
        };
        let own = time(&columns[0]);
        let mut cells = vec![format!("{}, {}", size_name(bytes), name(&mode)), number(own, 1)];
        for other in columns[1..].iter().map(time) {
            cells.extend([number(other, 1), number(ratio(other, own), 2)]);
        }
        if let Some(times) = crossing {
            let host = times.iter().find(|it| it.bytes == bytes).map(|it| it.crossing_microseconds);
            cells.extend([number(host, 1), number(ratio(own, host), 2)]);
        }
        cells
    };
    table(header, cases.map(row))
}
