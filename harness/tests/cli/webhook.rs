//! `--webhook`, against a server on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use crate::support::{Output, Project, failed, passed, report, shell_suite};

const SECRET: &str = "s3cret-path";

struct Server {
    url: String,
    /// The head and the body of each request.
    requests: Receiver<(String, Value)>,
}

impl Server {
    /// Gives every request this answer, and then hangs up.
    fn answering(answer: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/{SECRET}", listener.local_addr().unwrap());
        let (sender, requests) = channel();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = BufReader::new(stream.unwrap());
                let lines = stream.by_ref().lines().map(|line| line.unwrap().to_lowercase());
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
                stream.read_exact(&mut body).unwrap();
                let body = serde_json::from_slice(&body).unwrap_or_default();
                sender.send((head.join("\n"), body)).unwrap();
                stream.get_mut().write_all(answer.as_bytes()).unwrap();
            }
        });
        Self { url, requests }
    }

    fn with_status(status: u16) -> Self {
        let headers = format!("location: /{SECRET}\r\ncontent-length: {}", SECRET.len());
        Self::answering(format!("HTTP/1.1 {status} {SECRET}\r\n{headers}\r\n\r\n{SECRET}"))
    }

    fn only_body(&self) -> Value {
        let [(head, body)] = self.requests.try_iter().collect::<Vec<_>>().try_into().unwrap();
        assert!(head.starts_with(&format!("post /{SECRET} ")), "{head}");
        assert!(head.contains("content-type: application/json"), "{head}");
        body
    }
}

/// Without the machine's proxy or CI job. Whatever happens, the URL must not be printed.
fn harness(project: &Project, url: Option<&str>, arguments: &[&str]) -> Output {
    let mut command = project.command(arguments);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("CI_JOB_URL", "https://ci.invalid/7").envs(url.map(|url| ("HARNESS_WEBHOOK", url)));
    let output = Output::of(command);
    assert!(!format!("{output:?}").contains(SECRET), "{output:?}");
    output
}

fn message_for(chat: &str) -> Value {
    let (project, server) = (Project::new(), Server::with_status(200));
    let name = "&lt;!channel> *b* [a](b) {{DATE(x)}} &amp;";
    project.write("run.xml", report(&failed("c", name, "wrong")));
    let output = harness(&project, Some(&server.url), &["replay", "run.xml", "--webhook", chat]);
    assert_eq!((output.code, &*output.stderr), (1, ""));
    server.only_body()
}

#[test]
fn slack_gets_names_as_plain_text() {
    let message = message_for("slack");
    assert_eq!(message["text"], "1 unexpected failures -&gt; FAILED");
    let text = "• failure: wrong (c::&lt;!channel&gt; *b* [a](b) {{DATE(x)}} &amp;)";
    let plain = json!({"type": "plain_text", "text": text, "emoji": false});
    assert_eq!(message["blocks"][2]["text"], plain);
    assert_eq!(message["blocks"][3]["text"]["text"], "<https://ci.invalid/7|Open the CI job>");
}

#[test]
fn teams_gets_names_as_text_runs() {
    let attachment = &message_for("teams")["attachments"][0];
    assert_eq!(attachment["contentType"], "application/vnd.microsoft.card.adaptive");
    let card = &attachment["content"];
    assert_eq!(card["body"][0]["text"], "1 unexpected failures -> FAILED");
    let text = "• failure: wrong (c::<!channel> *b* [a](b) { {DATE(x)}} &)";
    assert_eq!(card["body"][2]["inlines"], json!([{"type": "TextRun", "text": text}]));
    assert_eq!(card["actions"][0]["url"], "https://ci.invalid/7");
}

#[test]
fn a_failed_delivery_is_a_warning() {
    let project = Project::new();
    project.write("run.xml", report(&passed("c", "t")));
    let replay = ["replay", "run.xml", "--webhook", "slack"];
    for (server, why) in [
        (Server::with_status(500), "the server answered 500"),
        (Server::with_status(302), "the server answered 302"),
        (Server::answering(format!("{SECRET}\r\n\r\n")), "the answer is not HTTP"),
        (Server::answering(String::new()), "the connection failed"),
    ] {
        let warning = format!("warning: the webhook's message is not delivered: {why}");
        harness(&project, Some(&server.url), &replay).is(0, &warning);
        assert_eq!(server.only_body()["text"], "1 passed -&gt; PASSED");
    }
    harness(&project, Some(""), &replay).is(0, "not delivered: HARNESS_WEBHOOK is empty");
}

#[test]
fn a_missing_or_malformed_url_is_refused_before_the_tests() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), "touch ran"));
    let run = ["run", "--webhook", "teams"];
    harness(&project, None, &run).is(2, "--webhook: HARNESS_WEBHOOK is not set");
    for url in [SECRET, &format!("file:///{SECRET}"), &format!("https:// {SECRET}")] {
        harness(&project, Some(url), &run).is(2, "HARNESS_WEBHOOK is not an http or https URL");
    }
    assert!(!project.path("ran").exists());
}

#[test]
fn the_url_reaches_no_test_and_no_file() {
    let (project, server) = (Project::new(), Server::with_status(202));
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), "env | tee -a seen"));
    let run = ["run", "--fact", &format!("hook={}", server.url), "--json", "v.json"];
    for more in [&[][..], &["--webhook", "teams"]] {
        harness(&project, Some(&server.url), &[&run, more].concat()).is(0, "PASSED");
    }
    assert_eq!(server.only_body()["type"], "message");
    assert!(project.read("seen").contains("CI_JOB_URL="));
    for file in walkdir::WalkDir::new(project.path("")).into_iter().flatten() {
        let content = std::fs::read(file.path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains(SECRET), "{file:?}");
    }
}

#[test]
fn no_test_finds_the_url_in_the_harness_or_its_supervisor() {
    let (project, server) = (Project::new(), Server::with_status(200));
    let script = "supervisor=$PPID; harness=$(awk '/^PPid/ {print $2}' /proc/$supervisor/status); \
        cat /proc/$harness/comm /proc/$$/environ /proc/$supervisor/environ /proc/$harness/environ > seen; true";
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), script));
    let mut command = project.command(&["run", "--webhook", "slack"]);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.envs([("HARNESS_WEBHOOK", &server.url), ("CHAT", &server.url)]);
    Output::of(command).is(0, "PASSED");
    let seen = project.read("seen");
    assert!(
        seen.starts_with("harness\n") && seen.contains("PATH=") && !seen.contains(SECRET),
        "{seen}"
    );
    assert_eq!(server.only_body()["text"], "1 passed -&gt; PASSED");
}

#[test]
fn the_message_has_no_token() {
    let (project, server) = (Project::new(), Server::with_status(200));
    project.write("run.xml", report(&failed("c", "t", "401 for ghp_Qm7xKd2PvR9sLw4TzY8bNc3HfJ6g")));
    harness(&project, Some(&server.url), &["replay", "run.xml", "--webhook", "slack"]).is(1, "");
    assert!(server.only_body().to_string().contains("401 for *** "));
}
