//! A monitor that asks for more than its clients have named. The client is another process, which is this test once more.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::broker::{MemoryDraft, SuccessorRequest, TapPart, Task};

const VARIABLE: &str = "BELLOWS_TEST_CLIENT";

fn text(route: &str, body: &Value) -> String {
    format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.to_string().len())
}

struct Site {
    folder: TempDir,
    rights: Rights,
}

impl Site {
    /// `None` in the process that is only a client.
    fn new() -> Option<Self> {
        if let Ok(order) = std::env::var(VARIABLE) {
            let (socket, is_marked, request): (PathBuf, bool, String) = serde_json::from_str(&order).unwrap();
            let connect = if is_marked { crate::socket::connect_for_any_bytes } else { crate::socket::connect };
            connect(&socket).unwrap().write_all(request.as_bytes()).unwrap();
            return None;
        }
        let (folder, mut rights) = (tempfile::tempdir().unwrap(), Rights::default());
        rights.keep_disk(DiskRight { id: "data".into(), path: "data".into(), is_writable: true });
        rights.keep_disk(DiskRight { id: "base".into(), path: "base".into(), is_writable: false });
        let fixtures =
            Fixtures { api: vec![folder.path().join("api").into()], vsock: Some("v".into()), ..Fixtures::default() };
        rights.restrict(fixtures);
        Some(Self { folder, rights })
    }

    /// A connection to the socket `name` in which `request` waits.
    fn connection(&self, name: &str, is_marked: bool, request: &str) -> UnixStream {
        let socket = self.folder.path().join(name);
        let _ = std::fs::remove_file(&socket);
        let (listener, mut client) =
            (UnixListener::bind(&socket).unwrap(), Command::new(std::env::current_exe().unwrap()));
        client.args(["--exact", std::thread::current().name().unwrap()]).stdout(Stdio::null());
        assert!(client.env(VARIABLE, json!([socket, is_marked, request]).to_string()).status().unwrap().success());
        listener.accept().unwrap().0
    }

    /// For each of the `requests`, whether it is granted during this call. None is before or afterwards.
    fn granted(&mut self, route: &str, body: Value, requests: &[Request]) -> String {
        let answers =
            |rights: &Rights| String::from_iter(requests.iter().map(|it| if rights.allow(it) { 'y' } else { 'n' }));
        let before = answers(&self.rights);
        self.rights.begin_call(1, self.connection("api", false, &text(route, &body)).into());
        let during = answers(&self.rights);
        self.rights.end_call(1);
        assert!(!before.contains('y') && answers(&self.rights) == before, "{before}");
        during
    }
}

fn disk(path: &str, writable: bool) -> Request {
    Request::Disk { path: path.into(), writable }
}

fn draft(path: &str, state: Option<&str>) -> Request {
    let memory = state.map(|state| MemoryDraft { state: state.into(), merges_into: None });
    Request::Draft { path: path.into(), spare: Vec::new(), memory }
}

#[test]
fn a_call_grants_what_it_names_and_only_while_it_lasts() {
    let Some(mut site) = Site::new() else { return };
    let disks = || {
        [disk("new", false), disk("new", true), disk("other", false), Request::Image("new".into()), draft("new", None)]
    };
    let mut granted = |route, body| site.granted(route, body, &disks());
    assert_eq!(granted("PATCH /drives/data", json!({ "drive_id": "data", "path_on_host": "new" })), "yynnn");
    assert_eq!(granted("PATCH /drives/base", json!({ "drive_id": "base", "path_on_host": "new" })), "ynnnn");
    assert_eq!(
        granted("PUT /drives/a", json!({ "drive_id": "a", "path_on_host": "new", "is_read_only": null })),
        "yynnn"
    );
    assert_eq!(granted("PUT /pmem/a", json!({ "id": "a", "path_on_host": "new", "read_only": true })), "ynnnn");
    assert_eq!(granted("PUT /mmds", json!({ "drive_id": "a", "path_on_host": "new" })), "nnnnn");

    let tap = |name: &str| Request::Tap(name.into(), TapPart::Whole);
    let links = [tap("tap1"), tap("tap2"), Request::Passt(Vec::new()), Request::Passt(vec![(80, 81)])];
    assert_eq!(site.granted("PUT /network-interfaces/a", json!({ "host_dev_name": "tap1" }), &links), "ynnn");
    let published = json!({ "host_dev_name": ":passt", "publish": [{ "host_port": 80, "guest_port": 81 }] });
    assert_eq!(site.granted("PUT /network-interfaces/a", published, &links), "nnny");

    let successor = |state: &str| {
        Request::Successor(SuccessorRequest {
            id: "vm".into(),
            task: Task::RollBack { state: state.into(), memory: "m".into(), resumes: true },
        })
    };
    let files = [
        draft("s", None),
        draft("m", Some("s")),
        draft("m", Some("x")),
        disk("s", true),
        successor("s"),
        successor("x"),
        Request::Leftover("s".into()),
        Request::Leftover("x".into()),
    ];
    let saved = json!({ "snapshot_path": "s", "mem_file_path": "m" });
    assert_eq!(site.granted("PUT /snapshot/create", saved.clone(), &files), "yynnnnyn");
    assert_eq!(site.granted("PUT /snapshot/rollback", saved, &files), "nnnnynnn");

    let upgrade = |binary: &str| {
        Request::Successor(SuccessorRequest { id: "vm".into(), task: Task::Upgrade { binary: binary.into() } })
    };
    let moves = [
        Request::Peer("there:1".into()),
        Request::Peer("there:2".into()),
        Request::Door("there:1".into()),
        Request::Image("tls/key.pem".into()),
        Request::Image("tls/other.pem".into()),
        disk("tls/key.pem", true),
        upgrade("new"),
        upgrade("other"),
    ];
    let all = json!({ "address": "there:1", "tls_path": "tls", "binary_path": "new" });
    assert_eq!(site.granted("PUT /migration/send", all.clone(), &moves), "ynnynnnn");
    assert_eq!(site.granted("PUT /upgrade", all.clone(), &moves), "nnnnnnyn");
    assert_eq!(site.granted("PUT /migration/receive", all, &moves), "nnnnnnnn");
}

#[test]
fn only_a_client_of_the_api_is_heard() {
    let Some(mut site) = Site::new() else { return };
    let request = text("PUT /drives/a", &json!({ "drive_id": "a", "path_on_host": "secret" }));
    let (mut ours, forged) = UnixStream::pair().unwrap();
    ours.write_all(request.as_bytes()).unwrap();
    let mut read = site.connection("api", false, &request);
    read.read_exact(&mut [0; 1]).unwrap();
    let listener = UnixListener::bind(site.folder.path().join("api.own")).unwrap();
    site.rights.fixtures.api.push(site.folder.path().join("api.own").into());
    UnixStream::connect(site.folder.path().join("api.own")).unwrap().write_all(request.as_bytes()).unwrap();
    let connections = [
        forged,
        read,
        listener.accept().unwrap().0,
        site.connection("vsock", false, &request),
        site.connection("api", true, &request),
        site.connection("api", false, &request),
    ];
    let is_heard = |connection: UnixStream| {
        let mut rights = site.rights.clone();
        rights.begin_call(1, connection.into());
        rights.allow(&disk("secret", true))
    };
    assert_eq!(connections.map(is_heard), [false, false, false, false, false, true]);
}

#[test]
fn a_running_monitor_cannot_widen_its_rights() {
    let Some(Site { mut rights, .. }) = Site::new() else { return };
    rights.restrict(Fixtures { vsock: Some("other".into()), ..Fixtures::default() });
    rights.keep_disk(DiskRight { id: "base".into(), path: "base".into(), is_writable: true });
    rights.keep_disk(DiskRight { id: "data".into(), path: "secret".into(), is_writable: true });
    let connects = |socket: &str| rights.allow(&Request::Connect { socket: socket.into(), port: 1 });
    assert_eq!(["v", "other"].map(connects), [true, false]);
    let flushes = |rights: &Rights, folder: &str| rights.allow_in_folder(folder.as_ref(), &Operation::Flush);
    assert_eq!(["data", "base", "secret"].map(|it| flushes(&rights, it)), [true, false, false]);
    let actions =
        [Action::MakeDisk("data.1".into()), Action::RemoveDiskAtTheEnd("data".into()), Action::Borrow("a".into())];
    assert!(!actions.iter().any(|it| rights.allow_action(it)) && !rights.allow_image_at("pmem.0".as_ref()));
    rights.give_up_disk("data");
    assert!(!flushes(&rights, "data"));
}

#[test]
fn a_clone_gets_what_was_named_for_it_and_the_read_only_disks() {
    let Some(mut site) = Site::new() else { return };
    let overrides = [json!({ "drive_id": "data", "path_on_host": "mine" })];
    let body = json!({ "api_socks": ["a", { "api_sock": "b", "drive_overrides": overrides }] });
    site.rights.begin_call(1, site.connection("api", false, &text("PUT /fork", &body)).into());
    let granted = |api_sock: &str, log_path: Option<&str>| {
        let clone =
            CloneRequest { api_sock: api_sock.into(), log_path: log_path.map(Into::into), ..CloneRequest::default() };
        let rights = site.rights.of_clone(&clone)?;
        assert!(
            !rights.allow_action(&Action::RemoveDiskAtTheEnd("mine".into()))
                && !rights.allow(&Request::Passt(Vec::new()))
        );
        Some(
            [disk("mine", true), disk("base", false), disk("base", true), disk("data", false)]
                .map(|it| rights.allow(&it)),
        )
    };
    assert_eq!(
        [granted("a", None), granted("b", None)],
        [Some([false, true, false, false]), Some([true, true, false, false])]
    );
    assert_eq!([granted("c", None), granted("b", Some("secret"))], [None, None]);
}
