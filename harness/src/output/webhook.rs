//! Posts a verdict to a chat. The URL is a credential, so no message has any part of it.

use std::time::Duration;

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use super::console::warn;
use super::{Chat, Render};
use crate::secrets::{WEBHOOK, webhook};
use harness_triage::error::Result;
use harness_triage::evaluate::TriageReport;

const TIMEOUT: Duration = Duration::from_secs(10);

/// An empty variable is not an error: a pull request from a fork gets its secrets that way.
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

/// The URL of the current job in GitHub Actions, GitLab or Jenkins.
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
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        // A redirect would drop the body, and its 200 would pass for a delivery.
        .max_redirects(0)
        .build();
    let agent = ureq::Agent::with_parts(config, DefaultConnector::default(), TypedResolver);
    match agent.post(url).content_type("application/json").send(body) {
        Ok(response) if response.status().is_success() => Ok(()),
        Ok(response) => Err(error!(Io, "the server answered {}", response.status())),
        Err(error) => Err(error!(Io, "{}", describe(&error))),
    }
}

/// Reports a failed name lookup as `HostNotFound`. std gives it no error kind or number of its own.
#[derive(Debug)]
struct TypedResolver;

impl Resolver for TypedResolver {
    fn resolve(
        &self,
        url: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        match DefaultResolver::default().resolve(url, config, timeout) {
            Err(ureq::Error::Io(_)) => Err(ureq::Error::HostNotFound),
            result => result,
        }
    }
}

/// ureq's own messages can quote the URL, so they are not used.
fn describe(error: &ureq::Error) -> String {
    use ureq::Error::*;
    match error {
        Timeout(_) => format!("there was no answer in {} s", TIMEOUT.as_secs()),
        HostNotFound => "the host was not found".into(),
        Tls(_) | Rustls(_) => "TLS failed".into(),
        // A rejected certificate arrives as this kind.
        Io(error) if error.kind() == std::io::ErrorKind::InvalidData => "TLS failed".into(),
        Io(error) => format!("the connection failed: {}", error.kind()),
        InvalidProxyUrl | ConnectProxyFailed(_) => "the proxy failed".into(),
        Protocol(_) => "the answer is not HTTP".into(),
        _ => "the connection failed".into(),
    }
}
