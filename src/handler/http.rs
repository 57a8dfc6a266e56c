//! HTTP jobs. A request is sent once: only the scheduler decides to send it again.

use super::command::emitter;
use super::lines::Lines;
use super::{Exit, SharedOutput};
use crate::model::{Context, HttpRequest};
use crate::tls::{self, Verify};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, Response, redirect};
use std::collections::HashMap;
use std::error::Error;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 5;
/// No more of a response is read.
const LONGEST_RESPONSE: usize = 64 * 1024;
/// The status is the answer. A body that trickles does not keep the lease.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);
/// Header values are ASCII. Other text is percent-encoded.
const UNSAFE_IN_HEADERS: &AsciiSet = CONTROLS;

/// The client that trusts this CA, or else the system's.
pub fn client(ca_pem: Option<&[u8]>) -> Result<Client, String> {
    static CLIENTS: LazyLock<Mutex<HashMap<Option<Vec<u8>>, Client>>> =
        LazyLock::new(Mutex::default);
    let mut clients = CLIENTS.lock().unwrap();
    if let Some(client) = clients.get(&ca_pem.map(Vec::from)) {
        return Ok(client.clone());
    }
    let redirects = redirect::Policy::custom(|attempt| {
        // Secrets may be in any header and in the body, so nothing is sent on to another origin.
        let is_same_origin = attempt
            .previous()
            .first()
            .is_some_and(|first| first.origin() == attempt.url().origin());
        // After 301 to 303, a POST would come back as a GET, and its 200 would pass for success.
        let keeps_method = matches!(attempt.status().as_u16(), 307 | 308);
        if is_same_origin && keeps_method && attempt.previous().len() <= MOST_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    let client = Client::builder()
        .tls_backend_preconfigured(tls::client_config(ca_pem, None, Verify::ChainAndName)?)
        .user_agent(concat!("solocron/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .redirect(redirects)
        .referer(false)
        .retry(reqwest::retry::never())
        // On a reused connection, "never sent" and "never answered" look the same.
        .pool_max_idle_per_host(0)
        .build()
        .map_err(explain)?;
    Ok(clients.entry(ca_pem.map(Vec::from)).or_insert(client).clone())
}

/// Without the URL, which may hold a secret.
pub fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

pub async fn call(request: &HttpRequest, context: Context, output: SharedOutput) -> Exit {
    let exchange = async {
        let prepared = prepare(request, &context).map_err(Exit::failed)?;
        prepared.send().await.map_err(|error| {
            let never_sent = error.is_connect() || error.is_builder();
            let cause = request.redactor.apply(explain(error).into()).into_owned();
            match never_sent {
                true => Exit::failed(format!("cannot connect: {cause}")),
                false => Exit::Unanswered {
                    reason: format!("the request was sent but not answered: {cause}"),
                },
            }
        })
    };
    let answered = async {
        match exchange.await {
            Ok(mut response) => {
                let (mut lines, mut emit) = (
                    Lines::new(request.redactor.clone()),
                    emitter(context.grant.job.name.clone(), output),
                );
                emit(&format!("HTTP {}", response.status()));
                let _ = tokio::time::timeout(
                    BODY_TIMEOUT,
                    read_body(&mut response, &mut lines, &mut emit),
                )
                .await;
                judge(request, &response)
            }
            Err(exit) => exit,
        }
    };
    context
        .cancellation
        .run_until_cancelled(answered)
        .await
        .unwrap_or(Exit::Stopped { exit_code: None })
}

fn prepare(request: &HttpRequest, context: &Context) -> Result<reqwest::RequestBuilder, String> {
    let method =
        Method::from_bytes(request.method.as_bytes()).map_err(|error| error.to_string())?;
    let mut builder = client(request.ca_pem.as_deref())?.request(method, request.url.expose());
    for (name, value) in &request.headers {
        builder = builder.header(name, value.expose().as_bytes());
    }
    if let Some(body) = &request.body {
        builder = builder.body(body.expose().to_owned());
    }
    let mut headers = HeaderMap::new();
    for (name, value) in [
        ("idempotency-key", context.idempotency_key()),
        ("solocron-job", context.job().to_owned()),
        ("solocron-tick", context.tick().to_string()),
        ("solocron-date", context.date().to_string()),
        ("solocron-attempt", context.attempt().to_string()),
        ("solocron-fencing-token", context.fencing_token().to_string()),
    ] {
        let value =
            HeaderValue::from_str(&utf8_percent_encode(&value, UNSAFE_IN_HEADERS).to_string());
        headers.insert(name, value.map_err(|error| error.to_string())?);
    }
    Ok(builder.headers(headers))
}

async fn read_body(response: &mut Response, lines: &mut Lines, emit: &mut impl FnMut(&str)) {
    let mut size = 0;
    while let Some(chunk) = response.chunk().await.transpose() {
        let Ok(chunk) = chunk else { return emit("[solocron: the response broke off]") };
        lines.feed(&chunk, emit);
        size += chunk.len();
        if size > LONGEST_RESPONSE {
            // The unfinished line is dropped, since it may end in half a secret.
            return emit("[solocron: the rest of the response was not read]");
        }
    }
    lines.flush(emit);
}

fn judge(request: &HttpRequest, response: &Response) -> Exit {
    let status = response.status();
    let accepted = match &request.accept_status[..] {
        [] => status.is_success(),
        accepted => accepted.contains(&status.as_u16()),
    };
    if accepted {
        return Exit::Succeeded { exit_code: None };
    }
    let hint = if status.is_redirection() {
        "; only 307 and 308 within one origin are followed"
    } else {
        ""
    };
    let retry_after = retry_after(response.headers()).unwrap_or_default().min(LONGEST_RETRY_AFTER);
    Exit::Failed { exit_code: None, reason: Some(format!("HTTP {status}{hint}")), retry_after }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let date = |text| jiff::fmt::rfc2822::parse(text).ok().map(|date| date.timestamp());
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        // A date is on the server's clock, so it counts from the server's own `Date`.
        let now = headers.get(reqwest::header::DATE).and_then(|now| date(now.to_str().ok()?));
        date(text)?.duration_since(now.unwrap_or_else(jiff::Timestamp::now)).try_into().ok()
    })
}
