//! Reads what comm-bench, nccl-tests and rccl-tests print.

use indexmap::IndexMap;
use serde::Deserialize;

use super::interval::median;
use super::{Mode, Point, Times};
use crate::text::shortened;

/// A line of `comm-bench run`. Any benchmark may print such lines.
#[derive(Deserialize)]
struct JsonPoint {
    operation: String,
    datatype: String,
    ranks: usize,
    #[serde(default)]
    processes: bool,
    bytes: u64,
    mode: Mode,
    microseconds: f64,
}

/// What the comments above the rows of nccl-tests say.
#[derive(Default)]
struct Table<'a> {
    operation: Option<&'a str>,
    is_graph: bool,
    ranks: usize,
    columns: Vec<&'a str>,
}

type Found = Result<Vec<(Point, f64)>, String>;

/// `program` names the operation where the output does not. A point that is printed several times
/// gets their median.
pub fn read(output: &str, program: &str) -> Result<Times, String> {
    let (mut table, mut all) = (Table::default(), IndexMap::<_, Vec<_>>::new());
    for line in output.lines().map(str::trim) {
        let found = match line.chars().next() {
            Some('{') if line.contains("\"microseconds\"") => json_point(line),
            Some('#') => {
                table.note(line);
                continue;
            }
            _ => table.row(line, program),
        };
        let place = |why: &str| format!("{why}: {}", shortened(line, 200));
        for (point, time) in found.map_err(|why| place(&why))? {
            if !(time.is_finite() && time > 0.0) {
                return Err(place("a time is not above zero"));
            }
            all.entry(point).or_default().push(time);
        }
    }
    match all.is_empty() {
        true => Err("it printed no time in the form of comm-bench or nccl-tests".into()),
        false => {
            Ok(all.into_iter().map(|(point, mut times)| (point, median(&mut times))).collect())
        }
    }
}

fn json_point(line: &str) -> Found {
    let JsonPoint { operation, datatype, ranks, processes, bytes, mode, microseconds } =
        serde_json::from_str(line).map_err(|why| format!("a line is no point ({why})"))?;
    let unit = if processes { "processes" } else { "ranks" };
    let series = format!("{operation}.{datatype}.{ranks}_{unit}");
    Ok(vec![(Point { series, mode, bytes }, microseconds)])
}

impl<'a> Table<'a> {
    fn note(&mut self, comment: &'a str) {
        let words: Vec<_> = comment[1..].split_whitespace().collect();
        match words[..] {
            ["Collective", "test", "starting:", program] => self.operation = Some(program),
            ["Collective", "test", "concluded:", ..] => *self = Self::default(),
            ["nThread", ..] => {
                let graphs = words.windows(2).find(|pair| pair[0] == "graph:");
                (self.is_graph, self.ranks) = (graphs.is_some_and(|pair| pair[1] != "0"), 0);
            }
            ["Rank", ..] => self.ranks += 1,
            ["size", "count", ..] => self.columns = words,
            _ => {}
        }
    }

    fn row(&self, line: &str, program: &str) -> Found {
        let cells: Vec<_> = line.split_whitespace().collect();
        let number = |place: usize| cells.get(place)?.parse::<u64>().ok();
        // Sizes below one element for each rank move nothing.
        let (Some(bytes @ 1..), Some(_), false) = (number(0), number(1), self.columns.is_empty())
        else {
            return Ok(Vec::new());
        };
        // A time stamp is two words under one heading.
        let wanted = self.columns.len() + usize::from(self.columns.contains(&"timestamp"));
        if cells.len() != wanted || line.contains(" NCCL ") {
            return Err("a row is broken, as by a log that NCCL_DEBUG_FILE could take".into());
        }
        let under = |names: &'static [&str]| {
            let pairs = self.columns.iter().zip(&cells);
            pairs.filter(move |(column, _)| names.contains(column)).map(|(_, cell)| *cell)
        };
        if under(&["#wrong"]).any(|count| !["0", "N/A"].contains(&count)) {
            return Err("it computed wrong values".into());
        }
        let operation = self.operation.unwrap_or(program).trim_end_matches("_mpi");
        let mut parts = vec![operation.trim_end_matches("_perf").to_owned()];
        parts.extend(under(&["type", "redop"]).filter(|cell| *cell != "none").map(Into::into));
        parts.extend(
            under(&["root"]).filter(|root| *root != "-1").map(|root| format!("root_{root}")),
        );
        parts.extend((self.ranks > 0).then(|| format!("{}_ranks", self.ranks)));
        let mode = if self.is_graph { Mode::Graph } else { Mode::Eager };
        let point = |(time, place): (&str, &str)| {
            let time = time.parse().map_err(|_| format!("{time:?} is no time"))?;
            Ok((Point { series: format!("{}.{place}", parts.join(".")), mode, bytes }, time))
        };
        under(&["time", "cputime"]).zip(["out_of_place", "in_place"]).map(point).collect()
    }
}
