//! Answers the guest's requests.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use httparse::{Header, Request, Status};
use serde_json::Value;

use super::Mmds;

/// With its body, which no route reads.
pub(super) const LONGEST_REQUEST: usize = 8 << 10;
const MOST_HEADERS: usize = 64;
const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_SECONDS: RangeInclusive<u64> = 1..=6 * 60 * 60;
/// Firecracker's name for a header, and EC2's.
const TOKEN: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const TOKEN_LIFE: [&str; 2] = ["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];
const JSON: &str = "application/json";
const BAD_REQUEST: &str = "400 Bad Request";

/// What to do about the first request of a connection's input.
pub(super) struct Exchange {
    /// The request's length.
    pub(super) consumed: usize,
    pub(super) response: Vec<u8>,
    pub(super) closes: bool,
}

struct Reply {
    status: &'static str,
    media_type: &'static str,
    /// Whole lines.
    headers: String,
    body: String,
}

impl Reply {
    fn plain(status: &'static str, body: impl Into<String>) -> Self {
        Self { status, media_type: "text/plain", headers: String::new(), body: body.into() }
    }

    fn exchange(self, consumed: usize, minor_version: u8, closes: bool) -> Exchange {
        let (Self { status, media_type, headers, body }, connection) =
            (self, if closes { "close" } else { "keep-alive" });
        let response = format!(
            "HTTP/1.{minor_version} {status}\r\nConnection: {connection}\r\nContent-Type: {media_type}\r\n\
             Content-Length: {}\r\n{headers}\r\n{body}",
            body.len()
        );
        Exchange { consumed, response: response.into(), closes }
    }
}

fn find<'h>(request: &Request<'_, 'h>, names: &[&str]) -> Option<Header<'h>> {
    request.headers.iter().find(|header| names.iter().any(|name| name.eq_ignore_ascii_case(header.name))).copied()
}

fn number(header: Header<'_>) -> Option<u64> {
    str::from_utf8(header.value).ok()?.parse().ok()
}

/// The JSON pointer that a request's target stands for. Doubled and trailing slashes mean nothing.
fn pointer(target: &str) -> Option<String> {
    let path = match target.strip_prefix("http://") {
        Some(rest) => rest.find('/').map_or("/", |start| &rest[start..]),
        None => target,
    };
    Some(path.strip_prefix('/')?.split('/').filter(|key| !key.is_empty()).flat_map(|key| ["/", key]).collect())
}

/// As EC2 gives it: a string as it is, and an object as the list of its keys.
fn plain_text(value: &Value) -> Option<String> {
    let line = |(key, inner): (&String, &Value)| format!("{key}{}", if inner.is_object() { "/" } else { "" });
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Object(fields) => Some(Vec::from_iter(fields.iter().map(line)).join("\n")),
        _ => None,
    }
}

impl Mmds {
    /// `None` while the request is incomplete, which it never is at [`LONGEST_REQUEST`].
    pub(super) fn exchange(&self, input: &[u8], now: Instant) -> Option<Exchange> {
        let refuse = |why: String| Some(Reply::plain(BAD_REQUEST, why).exchange(input.len(), 1, true));
        let too_long = || refuse(format!("a request may have {LONGEST_REQUEST} bytes"));
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = Request::new(&mut headers);
        let head = match request.parse(input) {
            Ok(Status::Complete(head)) => head as u64,
            Ok(Status::Partial) if input.len() < LONGEST_REQUEST => return None,
            Ok(Status::Partial) => return too_long(),
            Err(flaw) => return refuse(format!("this is no HTTP request: {flaw}")),
        };
        let body = find(&request, &["Content-Length"]).map_or(Some(0), number);
        let is_plain =
            find(&request, &["Transfer-Encoding"]).is_none_or(|it| it.value.eq_ignore_ascii_case(b"identity"));
        let Some(body) = body.filter(|_| is_plain) else {
            return refuse("a body needs a number as its Content-Length".into());
        };
        let consumed = match usize::try_from(head.saturating_add(body)) {
            Ok(whole) if whole <= input.len() => whole,
            Ok(..=LONGEST_REQUEST) => return None,
            _ => return too_long(),
        };
        let (method, minor_version) = (request.method?, request.version?);
        let reply = match (method, pointer(request.path?)) {
            (_, None) => Reply::plain(BAD_REQUEST, "the path must start with a slash"),
            ("GET", Some(pointer)) => self.read(&request, &pointer, now),
            ("PUT", Some(pointer)) => self.issue_token(&request, &pointer, now),
            _ => Reply {
                headers: "Allow: GET, PUT\r\n".into(),
                ..Reply::plain("405 Method Not Allowed", "only GET and PUT are served")
            },
        };
        let wish = |word: &[u8]| find(&request, &["Connection"]).is_some_and(|it| it.value.eq_ignore_ascii_case(word));
        // The client of a HEAD would take the body for the next response.
        let closes = method == "HEAD" || wish(b"close") || minor_version == 0 && !wish(b"keep-alive");
        Some(reply.exchange(consumed, minor_version, closes))
    }

    fn read(&self, request: &Request<'_, '_>, pointer: &str, now: Instant) -> Reply {
        let flaw = match find(request, &TOKEN) {
            None => Some((&self.tally.rx_no_token, "there is no X-metadata-token")),
            Some(token) if self.tokens.is_valid(token.value, now) => None,
            Some(_) => Some((&self.tally.rx_invalid_token, "the token is wrong, or has run out")),
        };
        if let Some((count, flaw)) = flaw {
            count.add(1);
            if self.options.requires_token {
                return Reply::plain("401 Unauthorized", format!("{flaw}: get one with PUT {TOKEN_PATH}"));
            }
        }
        let document = self.store.get().unwrap_or_default();
        let Some(value) = document.pointer(pointer) else { return absent(pointer) };
        if !self.options.is_always_plain && find(request, &["Accept"]).is_some_and(|it| it.value == JSON.as_bytes()) {
            return Reply { media_type: JSON, ..Reply::plain("200 OK", value.to_string()) };
        }
        match plain_text(value) {
            Some(text) => Reply::plain("200 OK", text),
            None => Reply::plain("501 Not Implemented", "only a string or an object can be given as plain text"),
        }
    }

    fn issue_token(&self, request: &Request<'_, '_>, pointer: &str, now: Instant) -> Reply {
        // So a proxy in the guest cannot be talked into fetching one.
        if find(request, &["X-Forwarded-For"]).is_some() {
            return Reply::plain(BAD_REQUEST, "a forwarded request gets no token");
        }
        if pointer != TOKEN_PATH {
            return absent(pointer);
        }
        let life = find(request, &TOKEN_LIFE).and_then(|header| Some((header.name, number(header)?)));
        let Some((name, seconds)) = life.filter(|(_, seconds)| TOKEN_SECONDS.contains(seconds)) else {
            let (least, most) = TOKEN_SECONDS.into_inner();
            return Reply::plain(BAD_REQUEST, format!("{} must be a number from {least} to {most}", TOKEN_LIFE[0]));
        };
        let token = self.tokens.issue(now, Duration::from_secs(seconds));
        Reply { headers: format!("{name}: {seconds}\r\n"), ..Reply::plain("200 OK", token) }
    }
}

fn absent(pointer: &str) -> Reply {
    Reply::plain("404 Not Found", format!("there is nothing at {pointer}"))
}

#[cfg(test)]
#[path = "http_tests.rs"]
mod tests;
