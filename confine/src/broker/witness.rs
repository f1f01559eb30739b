//! How the broker learns what a client of the API has named, without the monitor's word for it.
//!
//! The monitor leaves such a request unread in its connection, and shows the broker that. Only the client can have written it there.
//! The monitor chooses how much it has read before, so a request counts wherever it starts. JSON cannot hide one, since its strings
//! hold no line break. A connection that carries any bytes is [marked](crate::socket::connect_for_any_bytes), and counts for nothing.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use httparse::Status;
use rustix::net::{RecvFlags, recv, sockopt::socket_peercred};
use rustix::process::{getpid, getppid};

use crate::socket;

/// The most that a monitor leaves unread. A client could not write much more before it had to wait.
pub const MOST_UNREAD: usize = 160 << 10;
/// hyper's limit.
const MOST_HEADERS: usize = 100;

/// The calls that name something of the host's to a VM that runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    PutDrive,
    PatchDrive,
    PutPmem,
    PutInterface,
    Save,
    SaveWorkingSet,
    Rollback,
    Fork,
    Migrate,
    Upgrade,
}

impl Route {
    fn of(request: &httparse::Request<'_, '_>) -> Option<Self> {
        let target = request.path?.split(['?', '#']).next()?;
        let path = target.split_once("://").map_or(Some(target), |(_, rest)| Some(rest.split_once('/')?.1))?;
        let path = path.trim_matches('/');
        Some(match (request.method?, path.split_once('/').unwrap_or((path, ""))) {
            ("PUT", ("drives", _)) => Self::PutDrive,
            ("PATCH", ("drives", _)) => Self::PatchDrive,
            ("PUT", ("pmem", _)) => Self::PutPmem,
            ("PUT", ("network-interfaces", _)) => Self::PutInterface,
            ("PUT", ("snapshot", "create")) => Self::Save,
            ("PUT", ("snapshot", "working-set")) => Self::SaveWorkingSet,
            ("PUT", ("snapshot", "rollback")) => Self::Rollback,
            ("PUT", ("fork", "")) => Self::Fork,
            ("PUT", ("migration", "send")) => Self::Migrate,
            ("PUT", ("upgrade", "")) => Self::Upgrade,
            _ => return None,
        })
    }
}

fn join_chunks(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    while let Status::Complete((start, size)) = httparse::parse_chunk_size(rest).ok()? {
        if size == 0 {
            return Some(body);
        }
        let (chunk, later) = rest[start..].split_at_checked(size.try_into().ok()?)?;
        body.extend(chunk);
        rest = later.strip_prefix(b"\r\n")?;
    }
    None
}

fn body(head: &httparse::Request<'_, '_>, rest: &[u8]) -> Option<Vec<u8>> {
    let header = |name: &str| head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    if header("transfer-encoding").is_some() {
        return join_chunks(rest);
    }
    rest.get(..str::from_utf8(header("content-length")?.value).ok()?.parse().ok()?).map(Into::into)
}

/// Each with its body, if that is whole.
fn requests(bytes: &[u8]) -> impl Iterator<Item = (Route, Option<Vec<u8>>)> {
    let starts =
        (0..bytes.len()).map(|at| &bytes[at..]).filter(|it| it.starts_with(b"PUT ") || it.starts_with(b"PATCH "));
    starts.filter_map(|start| {
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let status = head.parse(start).ok()?;
        let route = Route::of(&head)?;
        Some((route, if let Status::Complete(length) = status { body(&head, &start[length..]) } else { None }))
    })
}

/// Whether a monitor should leave these `bytes` unread, which start with a request. That may be unfinished.
pub fn is_worth_showing(bytes: &[u8]) -> bool {
    let has_a_line = bytes.trim_ascii_start().contains(&b'\n');
    bytes.len() <= MOST_UNREAD && (!has_a_line || requests(bytes).next().is_some())
}

/// The requests that wait in `connection`, if that is a client's of one of the API's `sockets`.
pub(super) fn unread(connection: OwnedFd, sockets: &[OsString]) -> Option<Vec<(Route, Vec<u8>)>> {
    let (connection, mut bytes) = (UnixStream::from(connection), vec![0; MOST_UNREAD]);
    let is_the_api = |name: &OsStr| sockets.iter().any(|socket| socket == name);
    is_the_api(connection.local_addr().ok()?.as_pathname()?.as_os_str()).then_some(())?;
    // A client in another namespace has no id here.
    let is_ours = socket_peercred(&connection).is_ok_and(|peer| [Some(getpid()), getppid()].contains(&Some(peer.pid)));
    (!is_ours && !socket::carries_any_bytes(&connection)).then_some(())?;
    let (count, _) = recv(&connection, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
    Some(requests(&bytes[..count]).filter_map(|(route, body)| Some((route, body?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<(Route, Option<String>)> {
        requests(text.as_bytes()).map(|(route, body)| (route, body.map(|it| String::from_utf8(it).unwrap()))).collect()
    }

    #[test]
    fn a_request_is_found_in_every_form_that_the_api_takes() {
        for text in [
            "PUT /fork HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc",
            "\r\nPUT //fork/?a=/b HTTP/1.0\ncontent-length: 3\n\nabcGET /",
            "PUT http://localhost/fork HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2;x\r\nbc\r\n0\r\n\r\n",
            "PUT /mmds HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}PUT /fork HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc",
        ] {
            assert_eq!(found(text), [(Route::Fork, Some("abc".into()))], "{text}");
        }
    }

    #[test]
    fn each_start_of_one_is_kept_and_grants_nothing() {
        let whole = "PATCH /drives/a HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc";
        for start in (0..whole.len()).map(|length| &whole[..length]) {
            assert!(
                is_worth_showing(start.as_bytes()) && found(start).iter().all(|(_, body)| body.is_none()),
                "{start}"
            );
        }
        assert!(!is_worth_showing(b"PUT /files/write HTTP/1.1\r\n"));
    }

    #[test]
    fn json_cannot_carry_one() {
        let carried = serde_json::json!({ "a": "PUT /fork HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}" });
        assert!(found(&format!("PUT /mmds HTTP/1.1\r\n\r\n{carried:#}")).iter().all(|(_, body)| body.is_none()));
    }
}
