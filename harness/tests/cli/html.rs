//! What `report` puts in its page. ci/suites/browser tests what a browser makes of it.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::{Project, failed, fixture, passed, report, run_on, shell_suite, torch_rename};

struct Page {
    text: String,
    /// What can be read without the script.
    markup: String,
    data: Value,
}

impl Page {
    /// Runs `report`, which must end with `code`.
    #[track_caller]
    fn of(project: &Project, arguments: &[&str], code: i32) -> Self {
        project.harness(&[&["report"], arguments].concat()).is(code, " -> ");
        Self::at(project, "report.html")
    }

    fn at(project: &Project, name: &str) -> Self {
        let text = project.read(name);
        let between = |start, end| text.split_once(start).unwrap().1.split_once(end).unwrap().0;
        let data = serde_json::from_str(between(r#"type="application/json">"#, "</script>"));
        Self { markup: between("<body>", "<script").to_owned(), data: data.unwrap(), text }
    }

    fn place(&self, name: &str) -> usize {
        list(&self.data["tests"]["name"]).iter().position(|own| own == name).unwrap()
    }

    /// The test's log, or why the page lacks it.
    fn log(&self, name: &str) -> Result<&str, &str> {
        let log = &self.data["about"][self.place(name).to_string()]["log"];
        match log["text"].as_u64() {
            Some(place) => Ok(self.data["logs"][place as usize].as_str().unwrap()),
            None => Err(log["absent"].as_str().unwrap_or("no room")),
        }
    }

    /// The test's earlier outcomes, newest first.
    fn history(&self, name: &str) -> Vec<&str> {
        let history = &self.data["history"];
        let mark = |result: &[Value]| pick(&history["marks"], &result[1]).as_str().unwrap();
        list(&history["results"][self.place(name)]).chunks(3).map(mark).collect()
    }

    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        assert!(self.markup.contains(text), "wanted {text:?} in {}", self.markup);
        self
    }
}

fn list(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

fn pick<'a>(array: &'a Value, place: &Value) -> &'a Value {
    &array[place.as_u64().unwrap() as usize]
}

/// A whole run of the suite `s`.
fn record(events: impl IntoIterator<Item = Value>) -> String {
    let time = "2026-06-15T10:00:00Z";
    let start = json!({"event": "start", "version": 2, "time": time, "scope": "all", "facts": {},
        "suites": [{"name": "s", "minimum": 0}], "left_out": [], "every_suite": true});
    let end = json!({"event": "end", "time": time});
    [start].into_iter().chain(events).chain([end]).map(|event| format!("{event}\n")).collect()
}

fn result(name: &str, outcome: Value, log: &str) -> Value {
    json!({"event": "result", "suite": "s", "classname": "A", "name": name, "outcome": outcome,
        "seconds": 1.0, "log": log})
}

fn failure(name: &str, message: &str, log: &str) -> Value {
    let failure = json!({"kind": "failure", "message": message, "text": "", "excusable": true});
    result(name, json!({"failed": failure}), log)
}

#[test]
fn the_page_has_the_verdict_and_the_statuses_of_replay() {
    let (project, [run, before, after]) = (Project::new(), torch_rename());
    let [h100, empty] = ["h100", "reports/pytest-no-tests"].map(fixture);
    for (arguments, code, word) in [
        (&[&*run, "--known", &before][..], 1, "FAILED"),
        (&[&run, "--known", &after], 0, "PASSED"),
        (&[&h100], 1, "FAILED"),
        (&[&empty], 3, "INCOMPLETE"),
    ] {
        let page = Page::of(&project, arguments, code);
        page.says(&format!("<h1>{word}</h1>"));
        let tests = &page.data["tests"];
        let shown = list(&tests["name"]).iter().zip(list(&tests["status"]));
        let shown: Vec<_> =
            shown.map(|(name, status)| (name, pick(&tests["statuses"], status))).collect();
        let replayed = project.json(&[&["replay"], arguments].concat()).value();
        let judged = list(&replayed["tests"]).iter().map(|test| (&test["name"], &test["status"]));
        assert_eq!(shown, judged.collect::<Vec<_>>());
    }
}

#[test]
fn passes_without_proof_or_under_deny_are_not_shown_as_passed() {
    let project = Project::new();
    let whole = record([result("a", json!("passed"), "logs/a")]);
    project.write("run/record.jsonl", &whole);
    Page::of(&project, &["run"], 0).says("<h1>PASSED</h1>").says(r#"class="passed""#);

    project.list(json!({"a": "c"}));
    Page::of(&project, &["run", "--deny", "now-passing"], 1)
        .says("<h1>FAILED</h1>")
        .says("<h2>Forbidden by --deny (1)</h2>");

    project.write("run/record.jsonl", whole.trim_end().rsplit_once('\n').unwrap().0);
    let page = Page::of(&project, &["run"], 3);
    page.says("<h1>INCOMPLETE</h1>").says("the run was stopped before its end");
    assert!(page.text.contains("-&gt; INCOMPLETE</title>"));
}

#[test]
fn notes_of_every_shape_are_shown_with_the_most_urgent_first() {
    let (project, [run, before, after]) = (Project::new(), torch_rename());
    let page = Page::of(&project, &[&run, "--known", &before, "--against", &after], 1);
    let titles =
        ["<th>Verdict</th>", "Tests whose status changes", "Proposed renames", "Stale keys"];
    assert!(titles.map(|title| page.markup.find(title).expect(title)).is_sorted());
}

#[test]
fn a_page_that_cannot_be_written_is_exit_2() {
    let project = Project::new();
    project.write("run.xml", report(&passed("A", "a")));
    project.harness(&["report", "run.xml", "--out", "new/page.html"]).is(0, "Wrote new/page.html");
    assert!(project.path("new/page.html").is_file());
    project
        .harness(&["report", "run.xml", "--out", "run.xml/page.html"])
        .is(2, "run.xml/page.html");
}

#[test]
fn users_text_is_neither_markup_nor_a_slot_nor_hidden() {
    let odd = "</script><!--<i>{{script}}&amp;\u{202e}\u{0}";
    let project = Project::new();
    let warning = json!({"event": "warning", "suite": "s", "text": odd});
    project.write("run/record.jsonl", record([failure(odd, odd, "logs/a"), warning]));
    project.write("run/logs/a", odd);
    let page = Page::of(&project, &["run"], 1);
    let spelled = r"</script><!--<i>{{script}}&amp;\u{202e}\u{0}";
    assert_eq!(page.log(spelled), Ok(spelled));
    page.says(r"s: &lt;/script&gt;&lt;!--&lt;i&gt;{{script}}&amp;amp;\u{202e}\u{0}");
    assert_eq!(page.text.matches("</script>").count(), 2);
    assert!(["<!--", "<i>", "\u{202e}", "\0"].iter().all(|raw| !page.text.contains(raw)));
}

#[test]
fn a_command_that_would_be_shown_altered_is_left_out() {
    let project = Project::new();
    let tests = [failure("plain", "one", "logs/a"), failure("zero\u{200b}width", "two", "logs/a")];
    project.write("run/record.jsonl", record(tests));
    let data = Page::of(&project, &["run"], 1).data;
    assert_eq!(data["commands"]["of_test"], json!([0, null]));
}

#[test]
fn tests_share_the_text_of_their_commands() {
    let project = Project::new();
    let names = (0..500).flat_map(|at| [format!("a{at}"), format!("b[{at}]"), format!("c'{at}")]);
    project.write("run/record.jsonl", record(names.map(|name| result(&name, json!("passed"), ""))));
    let page = Page::of(&project, &["run"], 0);
    assert!(list(&page.data["commands"]["of_test"]).iter().all(Value::is_u64));
    assert_eq!(page.text.matches("harness run --suite s").count(), 3);
}

#[test]
fn a_run_and_a_merge_write_the_page_with_their_logs() {
    let project = Project::new();
    let script = r"printf '\033[31mred\033[0m\r\n10%%\r20%%\n'";
    let suites = [
        shell_suite("s", &failed("A", "a", "no"), script),
        shell_suite("t", &passed("A", "b"), ""),
    ];
    project.write("harness.toml", suites.concat());
    project.harness(&["run", "--html", "run.html"]).is(1, "FAILED");
    for shard in ["1", "2"] {
        project.harness(&["run", "--shard", &format!("{shard}/2"), "--out", &format!("p/{shard}")]);
    }
    project.harness(&["merge", "p", "--html", "merged.html"]).is(1, "FAILED");
    for name in ["run.html", "merged.html"] {
        let page = Page::at(&project, name);
        assert!(page.log("a").unwrap().contains("red\n10%\n20%\n"), "{:?}", page.log("a"));
        assert!(page.data["tests"]["started"][page.place("a")].is_u64());
    }
}

#[test]
fn logs_come_only_from_plain_files_among_the_run_folders_logs() {
    let project = Project::new();
    for file in ["beside/file", "run/file"] {
        project.write(file, "not for the page");
    }
    project.write("run/logs/good", "a log").write("run/logs/folder/file", "");
    symlink(project.path("beside/file"), project.path("run/logs/link")).unwrap();
    symlink(project.path("beside"), project.path("run/logs/linked")).unwrap();
    let mkfifo = std::process::Command::new("mkfifo").arg(project.path("run/logs/pipe")).status();
    assert!(mkfifo.unwrap().success());
    let absolute = project.path("beside/file").display().to_string();
    let refused = [
        &absolute,
        "../beside/file",
        "logs/../../beside/file",
        "file",
        "logs/link",
        "logs/linked/file",
        "logs/folder",
        "logs/pipe",
    ];
    let names = refused.into_iter().chain(["logs/good", "logs/gone"]);
    project.write("run/record.jsonl", record(names.map(|name| failure(name, "no", name))));

    let page = Page::of(&project, &["run"], 1);
    assert!(!page.text.contains("not for the page"));
    assert_eq!(page.log("logs/good"), Ok("a log"));
    assert_eq!(page.log("logs/gone"), Err("missing or unreadable"));
    let outside = "not a plain file among the run directory's logs";
    for name in refused {
        assert_eq!(page.log(name), Err(outside), "{name}");
    }
    let omissions = json!([format!("8 logs: {outside}."), "1 log: missing or unreadable."]);
    assert_eq!(page.data["omissions"], omissions);
}

#[test]
fn a_record_from_a_pipe_takes_no_logs_from_the_current_folder() {
    let project = Project::new();
    project.write("piped", record([failure("a", "no", "logs/a")])).write("logs/a", "another run's");
    let mut command = project.command(&["report", "-"]);
    command.stdin(std::fs::File::open(project.path("piped")).unwrap());
    assert_eq!(command.output().unwrap().status.code(), Some(1));
    let page = Page::at(&project, "report.html");
    assert_eq!(page.log("a"), Err("the run was not read from its directory"));
}

#[test]
fn long_texts_keep_their_ends() {
    let project = Project::new();
    // Each cut falls inside a character.
    let long = format!("first{}last!", "\u{20ac}".repeat(100_000));
    project.write("run/record.jsonl", record([failure("a", &long, "logs/a")]));
    project.write("run/logs/a", &long);
    let page = Page::of(&project, &["run"], 1);
    for (text, most) in
        [(page.log("a").unwrap(), 65), (page.data["messages"][0].as_str().unwrap(), 3)]
    {
        assert!(text.starts_with("first") && text.ends_with("last!") && text.len() < most << 10);
        assert!(text.contains("bytes are not in this page") && !text.contains('\u{fffd}'));
    }
    assert!(list(&page.data["omissions"]).contains(&json!("The middle of 1 log of over 64 KiB.")));
}

#[test]
fn when_logs_do_not_all_fit_each_group_gets_one_and_known_failures_come_last() {
    let project = Project::new();
    let many = (0..140).map(|number| (format!("many{number}"), "common"));
    let tests = [("known".into(), "old")].into_iter().chain(many).chain([("lone".into(), "rare")]);
    let events = tests.map(|(name, message): (String, _)| {
        project.write(format!("run/logs/{name}"), format!("{name}{}", "x".repeat(64_000)));
        failure(&name, message, &format!("logs/{name}"))
    });
    project.write("run/record.jsonl", record(events)).list(json!({"known": "c"}));
    let page = Page::of(&project, &["run"], 1);
    assert!(page.log("lone").is_ok() && page.log("many0").is_ok());
    assert_eq!([page.log("many139"), page.log("known")], [Err("no room"); 2]);
    assert_eq!(page.data["omissions"], json!(["10 logs, beyond the page's 8 MiB for them."]));
    assert!(page.text.len() < 9 << 20);
}

#[test]
fn the_history_is_of_earlier_runs_on_the_same_platform() {
    let project = Project::new();
    project.import(1, &["a", "b"], &["gpu=H100"]).import(2, &["a=no"], &["gpu=H100"]);
    project.import(3, &["a=skip"], &["gpu=MI300X"]).import(9, &["a=later"], &["gpu=H100"]);
    project.import(5, &["a=now", "b", "new"], &["gpu=H100"]);
    let page = Page::of(&project, &["run.xml", "--fact", "gpu=H100"], 1);
    let histories = ["a", "b", "new"].map(|name| page.history(name).join(" "));
    assert_eq!(histories, ["failed passed", "passed", ""]);
    let page = Page::of(&project, &["run.xml", "--fact", "gpu=H100", "--no-history"], 1);
    assert_eq!(page.data.get("history"), Some(&Value::Null));
}

#[test]
fn a_broken_history_costs_neither_the_page_nor_the_verdict() {
    let project = Project::new();
    project.write("run.xml", run_on(1, &["a=no"])).write(".harness/history.sqlite", "no database");
    project.harness(&["report", "run.xml"]).is(1, "the page omits the history");
    Page::at(&project, "report.html").says("<h1>FAILED</h1>");
}

#[test]
fn comparisons_go_with_their_tests() {
    let project = Project::new();
    let figures = json!({"series": "all_reduce", "mode": "graph", "bytes": 1024, "baseline": 10.0,
        "candidate": 15.0, "ratio": 1.5, "low": 1.4, "high": 1.6, "limit": 1.1, "rounds": 9,
        "finding": "slower"});
    let comparison = json!({"event": "comparison", "suite": "s", "classname": "A", "name": "slow",
        "comparison": figures});
    let tests = [result("other", json!("passed"), "logs/a"), failure("slow", "slower", "logs/a")];
    project.write("run/record.jsonl", record(tests.into_iter().chain([comparison])));
    let page = Page::of(&project, &["run"], 1);
    assert_eq!(page.data["comparisons"], json!([[page.place("slow"), figures]]));
}

#[test]
fn status_writes_its_page_beside_its_usual_output() {
    let project = Project::new();
    project.list(json!({"a": "c", "b": "c"}));
    let printed = project.json(&["status", "--html", "new/status.html"]).value();
    let page = Page::at(&project, "new/status.html");
    page.says("2 entries").says("Keys without an owner (2)");
    assert_eq!(page.data["by_category"], printed["by_category"]);
    project.harness(&["status", "--html", "new"]).is(2, "--html new: this is a directory");
}
