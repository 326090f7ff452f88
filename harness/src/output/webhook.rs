//! Posts a verdict to a chat. The URL is a credential, so no message has any part of it.

use std::time::Duration;

use ureq::http::Uri;

use super::console::warn;
use super::{Chat, Render};
use crate::secrets::{WEBHOOK, webhook};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::evaluate::TriageReport;

const PATIENCE: Duration = Duration::from_secs(10);

/// An empty variable is no mistake: that is how a secret reaches a pull request from a fork.
pub fn url() -> Result<Option<Uri>> {
    let refuse = |why| error!(Usage, "--webhook: {WEBHOOK} {why}");
    let is_web = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|host| !host.is_empty())
    };
    match webhook().ok_or_else(|| refuse("is not set"))? {
        "" => Ok(None),
        text => match text.parse().ok().filter(is_web) {
            None => Err(refuse("is not an http or https URL")),
            url => Ok(url),
        },
    }
}

pub fn publish(chat: Chat, report: &TriageReport) {
    let deliver = || {
        let url = url()?.ok_or_else(|| error!(Io, "{WEBHOOK} is empty"))?;
        post(url, &chat.message(&report.page(), report.verdict(), job_link().as_deref()))
    };
    deliver().unwrap_or_else(|error| warn("the webhook's message is not delivered", &error));
}

/// Of GitHub Actions, GitLab or Jenkins.
fn job_link() -> Option<String> {
    let get = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let github = || {
        let (server, repository) = (get("GITHUB_SERVER_URL")?, get("GITHUB_REPOSITORY")?);
        Some(format!("{server}/{repository}/actions/runs/{}", get("GITHUB_RUN_ID")?))
    };
    github().or_else(|| get("CI_JOB_URL")).or_else(|| get("BUILD_URL"))
}

fn post(url: Uri, body: &str) -> Result<()> {
    let config = ureq::Agent::config_builder()
        .timeout_global(Some(PATIENCE))
        .http_status_as_error(false)
        // A redirect would drop the body, and its 200 would pass for a delivery.
        .max_redirects(0)
        .build();
    match config.new_agent().post(url).content_type("application/json").send(body) {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) => Err(error!(Io, "the server answered {}", answer.status())),
        Err(error) => Err(Error::new(ErrorKind::Io, cause(&error))),
    }
}

/// In our own words, since the library's can quote the URL.
fn cause(error: &ureq::Error) -> String {
    use ureq::Error::*;
    match error {
        Timeout(_) => format!("there was no answer in {} s", PATIENCE.as_secs()),
        HostNotFound => "the host was not found".into(),
        Tls(_) | Rustls(_) => "TLS failed".into(),
        // This is how a refused certificate comes.
        Io(error) if error.kind() == std::io::ErrorKind::InvalidData => "TLS failed".into(),
        // std gives a failed name lookup no kind of its own, and no error number.
        Io(error) if error.to_string().contains("lookup") => "the host was not found".into(),
        Io(error) => format!("the connection failed: {}", error.kind()),
        InvalidProxyUrl | ConnectProxyFailed(_) => "the proxy failed".into(),
        Protocol(_) => "the answer is not HTTP".into(),
        _ => "the connection failed".into(),
    }
}
