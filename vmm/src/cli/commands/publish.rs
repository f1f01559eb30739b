//! `--publish` on the command line.

use crate::config::PublishedPort;

pub(super) fn parse(text: &str) -> Result<PublishedPort, &'static str> {
    let ports = text.trim().trim_end_matches("/tcp");
    let ports = ports.strip_prefix("127.0.0.1:").unwrap_or(ports);
    let (host, guest) = ports.split_once(':').unwrap_or((ports, ports));
    let port = host
        .parse()
        .ok()
        .zip(guest.parse().ok())
        .map(|(host_port, guest_port)| PublishedPort { host_port, guest_port });
    port.ok_or("write HOST:GUEST, two TCP ports from 1 to 65535; the first is always on 127.0.0.1")
}
