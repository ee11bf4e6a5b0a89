//! Requests to the hub, with the variables of the environment that Python's client reads.

use crate::error::{ensure, fail};
use candle_core::{Error, Result};
use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::{StatusCode, Url, redirect::Policy};
use std::path::PathBuf;
use std::time::Duration;

const TRIES: u32 = 3;
pub const TOKEN_ADVICE: &str = "check the name, and set HF_TOKEN for a private or gated model";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn flag(name: &str) -> bool {
    variable(name).is_some_and(|flag| ["1", "on", "true", "yes"].contains(&&*flag.to_lowercase()))
}

/// With `~` and other variables expanded.
fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.to_str().map(String::from);
    variable(name)
        .map(|text| shellexpand::full_with_context_no_errors(&text, home, variable).as_ref().into())
}

fn home() -> PathBuf {
    let caches =
        path("XDG_CACHE_HOME").unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"));
    path("HF_HOME").unwrap_or(caches.join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home().join("hub"))
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// With its causes.
pub fn explained(error: impl std::error::Error) -> Error {
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Error::Msg(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}

/// How long the hub asks us to wait.
fn pause_of(response: &Response) -> Option<Duration> {
    let limit = || {
        header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    let text = header(response, "retry-after")
        .or_else(|| limit().filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS))?;
    let until = || {
        Some(
            jiff::fmt::rfc2822::parse(text).ok()?.timestamp().as_second() + 1
                - jiff::Timestamp::now().as_second(),
        )
    };
    Some(Duration::from_secs(text.trim().parse().ok().or_else(until)?.max(0) as u64))
}

pub struct Client {
    following: blocking::Client,
    /// Follows no redirect to another host, since the hub's own answer describes the file.
    staying: blocking::Client,
    endpoint: Url,
    token: Option<String>,
    /// A request fails at once if the hub asks for a longer pause.
    longest_pause: Duration,
}

impl Client {
    pub fn new(longest_pause: Duration) -> Result<Self> {
        let limit = variable("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or("15".into());
        let Ok(seconds) = limit.parse::<u32>() else {
            fail!("HF_HUB_DOWNLOAD_TIMEOUT is {limit:?}: expected whole seconds")
        };
        // The limit is on the wait for an answer and on each read, not on a whole download.
        let client = |redirects: Policy| {
            let builder = blocking::Client::builder()
                .user_agent(concat!("candle-sparse/", env!("CARGO_PKG_VERSION")));
            builder
                .timeout(Duration::from_secs(seconds.into()))
                .redirect(redirects)
                .build()
                .map_err(explained)
        };
        let on_the_hub = Policy::custom(|step| match step.previous() {
            [first, rest @ ..] if rest.len() < 8 && first.origin() == step.url().origin() => {
                step.follow()
            }
            _ => step.stop(),
        });
        let address = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let Some(endpoint) = Url::parse(&address).ok().filter(|url| !url.cannot_be_a_base()) else {
            fail!("HF_ENDPOINT is {address:?}: expected a URL")
        };
        let saved =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home().join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_string());
        let token =
            token.filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Ok(Self {
            following: client(Policy::default())?,
            staying: client(on_the_hub)?,
            endpoint,
            token,
            longest_pause,
        })
    }

    pub fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint was checked").pop_if_empty().extend(parts);
        url
    }

    /// Gives `read` a good answer. `first_byte` says where each try is to start, and a try that moves it costs none.
    pub fn get<T>(
        &self,
        url: &Url,
        first_byte: impl Fn() -> u64,
        read: impl Fn(Response) -> Result<T>,
    ) -> Result<T> {
        let request = || match (self.following.get(url.clone()), first_byte()) {
            (request, 0) => request,
            (request, first) => request.header("range", format!("bytes={first}-")),
        };
        self.send(url, request, &first_byte, |status| status.is_success(), read)
    }

    /// The headers of a file, or `None` if there is no such file.
    pub fn head(&self, url: &Url) -> Result<Option<Response>> {
        let is_answer =
            |status: StatusCode| status.as_u16() < 400 || status == StatusCode::NOT_FOUND;
        let read = |response: Response| {
            Ok((response.status() != StatusCode::NOT_FOUND).then_some(response))
        };
        self.send(url, || self.staying.head(url.clone()), &|| 0, is_answer, read)
    }

    /// Tries again after a failure that may pass.
    fn send<T>(
        &self,
        url: &Url,
        request: impl Fn() -> RequestBuilder,
        progress: &dyn Fn() -> u64,
        is_answer: fn(StatusCode) -> bool,
        read: impl Fn(Response) -> Result<T>,
    ) -> Result<T> {
        let (mut failures, mut furthest, place) = (0, progress(), url.path());
        loop {
            let (cause, pause) =
                match self.token.iter().fold(request(), RequestBuilder::bearer_auth).send() {
                    Ok(response) if is_answer(response.status()) => match read(response) {
                        Ok(result) => return Ok(result),
                        Err(error) => (error.to_string(), None),
                    },
                    Ok(response) => {
                        let status = response.status();
                        ensure!(
                            ![401, 403].contains(&status.as_u16()),
                            "{place}: HTTP {status}: {TOKEN_ADVICE}"
                        );
                        ensure!(
                            status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
                            "{place}: HTTP {status}"
                        );
                        (format!("HTTP {status}"), pause_of(&response))
                    }
                    Err(error) => (explained(error.without_url()).to_string(), None),
                };
            failures = if progress() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(progress());
            let pause = pause.unwrap_or(Duration::from_millis(250 << failures));
            ensure!(
                pause <= self.longest_pause,
                "{place}: {cause}: the hub asks to try again in {} seconds",
                pause.as_secs()
            );
            ensure!(failures < TRIES, "{place}: {cause}");
            std::thread::sleep(pause);
        }
    }
}
