//! A registry on loopback that hands out bearer tokens, and misbehaves on request.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::forge::Layout;

pub struct State {
    /// Every tag stands for its index.
    pub layout: Layout,
    /// The path of each `GET`.
    pub requests: Vec<String>,
    /// The next request for this digest or tag gets half of it, and its connection goes to `Mock::halted`.
    pub halt: Option<String>,
}

pub struct Mock {
    pub address: String,
    pub halted: Receiver<TcpStream>,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(layout: Layout) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { layout, requests: Vec::new(), halt: None }));
        let (sender, halted) = channel();
        let mock = Self { address: listener.local_addr().unwrap().to_string(), halted, state: state.clone() };
        std::thread::spawn(move || listener.incoming().for_each(|it| _ = serve(it.unwrap(), &state, &sender)));
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn reference(&self, suffix: &str) -> String {
        format!("{}/app{suffix}", self.address)
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, halted: &Sender<TcpStream>) -> io::Result<()> {
    let mut request = BufReader::new(stream.try_clone()?);
    if !request.fill_buf()?.starts_with(b"G") {
        state.lock().unwrap().requests.push("no GET".into());
        return Ok(());
    }
    let lines = Vec::from_iter(request.lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let path = lines[0].split(' ').nth(1).unwrap();
    let last = path.rsplit('/').next().unwrap();
    let mut state = state.lock().unwrap();
    state.requests.push(path.into());
    let (status, body) = match state.layout.blobs.get(last) {
        _ if path.starts_with("/token?") => ("200 OK".into(), br#"{"token": "ticket"}"#.into()),
        _ if !lines.iter().any(|line| line.ends_with("Bearer ticket")) => {
            (format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{}/token\"", stream.local_addr()?), Vec::new())
        }
        Some(blob) => ("200 OK".into(), blob.clone()),
        None if path.contains("/manifests/") => ("200 OK".into(), state.layout.index().into()),
        None => ("404 No".into(), Vec::new()),
    };
    let halts = state.halt.take_if(|digest| digest == last).is_some();
    drop(state);
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
    stream.write_all(&body[..if halts { body.len() / 2 } else { body.len() }])?;
    if halts {
        halted.send(stream).unwrap();
    }
    Ok(())
}
