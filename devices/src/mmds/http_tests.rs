use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::mmds::{Options, Store};

fn service(adjust: impl FnOnce(&mut Options)) -> Mmds {
    let (store, mut options) = (Arc::new(Store::default()), Options::default());
    store
        .put(json!({ "latest": { "id": "i-1", "a/b": "slash", "keys": { "0": "k" }, "list": ["x"], "n": 3 } }))
        .unwrap();
    adjust(&mut options);
    Mmds::new(store, options).unwrap()
}

/// The status and the body.
fn ask_at(service: &Mmds, now: Instant, line: &str, headers: &[&str]) -> (u16, String) {
    let request = format!("{line} HTTP/1.1\r\n{}\r\n", String::from_iter(headers.iter().flat_map(|it| [it, "\r\n"])));
    let exchange = service.exchange(request.as_bytes(), now).unwrap();
    let response = String::from_utf8(exchange.response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(exchange.consumed == request.len() && head.contains(&format!("Content-Length: {}", body.len())));
    (head[9..12].parse().unwrap(), body.into())
}

fn ask(service: &Mmds, line: &str, headers: &[&str]) -> (u16, String) {
    ask_at(service, Instant::now(), line, headers)
}

#[test]
fn a_path_is_read_as_plain_text_or_as_json() {
    let (service, as_json) = (service(|_| {}), ["accept: application/json"]);
    let cases: [(_, &[_], _); 9] = [
        ("/", &[], "latest/"),
        ("/latest", &[], "a/b\nid\nkeys/\nlist\nn"),
        ("//latest///id/", &["Accept: */*"], "i-1"),
        ("http://169.254.169.254/latest/id", &[], "i-1"),
        ("/latest/a~1b", &[], "slash"),
        ("/latest/list/0", &[], "x"),
        ("/latest/id", &as_json, "\"i-1\""),
        ("/latest/keys", &as_json, r#"{"0":"k"}"#),
        ("/latest/n", &as_json, "3"),
    ];
    for (path, headers, body) in cases {
        assert_eq!(ask(&service, &format!("GET {path}"), headers), (200, body.into()), "{path}");
    }
    let refused = ["GET /latest/n", "GET /latest/list", "GET /absent", "PUT /latest/id", "PATCH /latest", "GET latest"];
    assert_eq!(refused.map(|line| ask(&service, line, &[]).0), [501, 501, 404, 404, 405, 400]);
    let like_ec2 = self::service(|options| options.is_always_plain = true);
    assert_eq!(ask(&like_ec2, "GET /latest/id", &as_json), (200, "i-1".into()));
}

#[test]
fn a_token_opens_version_2_for_its_life_and_in_its_own_vm() {
    let ([service, other], now) = ([(); 2].map(|()| service(|options| options.requires_token = true)), Instant::now());
    for (life, name) in TOKEN_LIFE.into_iter().zip(TOKEN) {
        let (status, token) = ask_at(&service, now, "PUT /latest/api/token", &[&format!("{life}: 60")]);
        let read = |service, token: &str, seconds| {
            let header = format!("{}: {token}", name.to_uppercase());
            ask_at(service, now + Duration::from_secs(seconds), "GET /latest/id", &[&header]).0
        };
        assert_eq!([status, read(&service, &token, 59), read(&service, &token, 60)], [200, 200, 401]);
        let mut lengthened = token.clone();
        lengthened.replace_range(7..8, "B");
        assert_eq!(
            [read(&other, &token, 0), read(&service, &lengthened, 0), read(&service, &token[..12], 0)],
            [401; 3]
        );
    }
    assert_eq!(["GET /latest/id", "GET /absent"].map(|line| ask(&service, line, &[]).0), [401; 2]);
    assert_eq!([&service.tally.rx_no_token, &service.tally.rx_invalid_token].map(|count| count.get()), [2, 6]);

    let issue = |headers: &[&str]| ask(&service, "PUT /latest/api/token", headers).0;
    let lives = ["1", "21600", "0", "21601", "-1", "soon"].map(|it| issue(&[&format!("{}: {it}", TOKEN_LIFE[0])]));
    assert_eq!(lives, [200, 200, 400, 400, 400, 400]);
    assert_eq!([issue(&[]), issue(&["X-metadata-token-ttl-seconds: 9", "x-forwarded-for: 10.0.0.1"])], [400; 2]);
    assert_eq!(ask(&self::service(|_| {}), "GET /latest/id", &["X-metadata-token: wrong"]).0, 200);
}

#[test]
fn i9_a_request_ends_where_it_says_or_at_the_limit() {
    let service = service(|_| {});
    let outcome = |input: &str| service.exchange(input.as_bytes(), Instant::now()).map(|it| (it.consumed, it.closes));
    let request = "PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\nab";
    assert!((0..request.len()).all(|len| outcome(&request[..len]).is_none()));
    assert_eq!(outcome(&request.repeat(2)), Some((request.len(), false)));
    let endless = format!("GET /{}", "a".repeat(LONGEST_REQUEST - 5));
    let closing = [
        &endless,
        "\u{1}",
        "GET / HTTP/1.0\r\n\r\n",
        "GET / HTTP/1.1\r\nConnection: Close\r\n\r\n",
        "HEAD / HTTP/1.1\r\n\r\n",
        "PUT / HTTP/1.1\r\nContent-Length: 18446744073709551615\r\n\r\n",
        "PUT / HTTP/1.1\r\nContent-Length: two\r\n\r\n",
        "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
    ];
    closing.into_iter().for_each(|input| assert_eq!(outcome(input), Some((input.len(), true)), "{input:.40}"));
}
