//! Reads what comm-bench, nccl-tests and rccl-tests print.

use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;

use harness_triage::error::Result;
use harness_triage::model::{Mode, Point};
use harness_triage::perf::Times;
use harness_triage::perf::interval::median;
use harness_triage::text::{plain, shortened};

const BROKEN: &str = "a row is broken, as by a log that NCCL_DEBUG_FILE could take";
const PLACEMENTS: [&str; 2] = ["out-of-place", "in-place"];

/// What launchers put before a rank's output.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    // Open MPI's and MPICH's. They also tag the rest of a line that was written in parts.
    let anywhere = r"\[\d+,\d+\](\[\S+\])?<std(out|err)>:|\[\d+\] ";
    // Open MPI's with a time, torchrun's, and those of srun, PALS and pdsh.
    let first = r"[^#<]*<std(out|err)>:|\[\w+\]:|[\w.-]+( \d+)?:\s";
    Regex::new(&format!(r"{anywhere}|^(\s*({first}))+")).expect("valid")
});
/// A size, a count and a type, wherever they stand in a line.
static ROW: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\d +\d+ +(u?int\d*|char|half|b?float\d*|double|fp?8\w*)( |$)").expect("valid")
});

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
    /// `out-of-place` and `in-place`, as far as the heading names them.
    placements: Vec<&'a str>,
    columns: Vec<&'a str>,
}

type Points = Result<Vec<(Point, f64)>>;

/// `program` names the operation where the output does not. A point that is printed several times
/// gets their median.
pub fn read(output: &str, program: &str) -> Result<Times> {
    let (mut table, mut all) = (Table::default(), IndexMap::<_, Vec<_>>::new());
    let untagged = |line| TAG.replace_all(&plain(line), "").into_owned();
    let lines: Vec<_> = output.lines().map(untagged).collect();
    for line in lines.iter().map(|line| line.trim()) {
        // A point behind other text is an error, so that it is not silently lost.
        let is_json = line.contains("\"microseconds\"")
            && (line.starts_with('{') || line.contains("\"operation\""));
        let found = match line.chars().next() {
            _ if is_json => json_point(line),
            Some('#') if !ROW.is_match(line) => {
                table.read_comment(line);
                continue;
            }
            _ => table.row(line, program),
        };
        let in_line = |why: &str| error!(Runner, "{why}: {}", shortened(line, 200));
        for (point, time) in found.map_err(|why| in_line(&why.to_string()))? {
            if !(time.is_finite() && time > 0.0) {
                return Err(in_line("a time is not above zero"));
            }
            all.entry(point).or_default().push(time);
        }
    }
    if all.is_empty() {
        bail!(Runner, "it printed no time in the form of comm-bench or nccl-tests");
    }
    Ok(all.into_iter().map(|(point, mut times)| (point, median(&mut times))).collect())
}

fn json_point(line: &str) -> Points {
    let JsonPoint { operation, datatype, ranks, processes, bytes, mode, microseconds } =
        serde_json::from_str(line)
            .map_err(|why| error!(Runner, "a line is no point ({why})").caused_by(why))?;
    let unit = if processes { "processes" } else { "ranks" };
    let series = format!("{operation}.{datatype}.{ranks}_{unit}");
    Ok(vec![(Point { series, mode, bytes }, microseconds)])
}

impl<'a> Table<'a> {
    fn read_comment(&mut self, comment: &'a str) {
        let words: Vec<_> = comment[1..].split_whitespace().collect();
        match words[..] {
            ["Collective", "test", "starting:", program] => self.operation = Some(program),
            ["Collective", "test", "concluded:", ..] => *self = Self::default(),
            ["nThread", ..] => {
                let graphs = words.windows(2).find(|pair| pair[0] == "graph:");
                (self.is_graph, self.ranks) = (graphs.is_some_and(|pair| pair[1] != "0"), 0);
            }
            ["Rank", ..] => self.ranks += 1,
            [first, ..] if PLACEMENTS.contains(&first) => self.placements = words,
            ["size", "count", ..] => self.columns = words,
            _ => {}
        }
    }

    fn row(&self, line: &str, program: &str) -> Points {
        let mut cells: Vec<_> = line.split_whitespace().collect();
        let number = |index: usize| cells.get(index)?.parse::<u64>().ok();
        let bytes = match (number(0), number(1), self.columns.is_empty()) {
            // Sizes below one element for each rank move nothing.
            (Some(0), Some(_), _) => return Ok(Vec::new()),
            (Some(bytes), Some(_), false) => bytes,
            _ if ROW.is_match(line) => bail!(Runner, "{BROKEN}"),
            _ => return Ok(Vec::new()),
        };
        // Older releases leave `redop` blank for an operation that reduces nothing.
        let is_figure = |cell: &&str| *cell == "N/A" || cell.parse::<f64>().is_ok();
        if let Some(index) = self.columns.iter().position(|column| *column == "redop")
            && cells.get(index).is_some_and(is_figure)
        {
            cells.insert(index, "none");
        }
        // A time stamp is two words under one heading.
        let wanted = self.columns.len() + usize::from(self.columns.contains(&"timestamp"));
        if cells.len() != wanted || line.contains(" NCCL ") {
            bail!(Runner, "{BROKEN}");
        }
        let under = |names: &'static [&str]| {
            let pairs = self.columns.iter().zip(&cells);
            pairs.filter(move |(column, _)| names.contains(column)).map(|(_, cell)| *cell)
        };
        if under(&["#wrong"]).any(|count| !["0", "N/A"].contains(&count)) {
            bail!(Runner, "it computed wrong values");
        }
        let operation = self.operation.unwrap_or(program).trim_end_matches("_mpi");
        let mut parts = vec![operation.trim_end_matches("_perf").to_owned()];
        parts.extend(under(&["type", "redop"]).filter(|cell| *cell != "none").map(Into::into));
        let roots = under(&["root"]).filter(|root| *root != "-1");
        parts.extend(roots.map(|root| format!("root_{root}")));
        parts.extend((self.ranks > 0).then(|| format!("{}_ranks", self.ranks)));
        let mode = if self.is_graph { Mode::Graph } else { Mode::Eager };
        let point = |(time, placement): (&str, &&str)| {
            let time = time.parse().map_err(|_| error!(Runner, "{time:?} is no time"))?;
            let series = format!("{}.{}", parts.join("."), placement.replace('-', "_"));
            Ok((Point { series, mode, bytes }, time))
        };
        let times: Vec<_> = under(&["time", "cputime"]).collect();
        let placements =
            if self.placements.len() == times.len() { &self.placements[..] } else { &PLACEMENTS };
        // One placement may be left out, but a row without any time is a lost point.
        let has_time = times.iter().any(|time| *time != "N/A");
        let timed =
            times.into_iter().zip(placements).filter(|(time, _)| *time != "N/A" || !has_time);
        timed.map(point).collect()
    }
}
