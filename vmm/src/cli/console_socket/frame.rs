//! What `bellows attach` and a clone tell each other. A frame is a kind, a length of 16 bits, and so many bytes.

use std::io::{self, Read};

/// The most bytes in one frame.
pub(in crate::cli) const LONGEST: usize = u16::MAX as usize;
const HEADER: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cli) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::cli) enum Frame {
    /// The clone's first.
    Hello {
        on_pipes: bool,
    },
    Output(Stream, Vec<u8>),
    /// The clone's last, if it ends.
    Exit(u8),
    /// The clone's last, if another client takes over.
    Displaced,
    Input(Vec<u8>),
    /// A client that only leaves does not send this.
    EndOfInput,
}

impl Frame {
    pub(in crate::cli) fn encode(&self) -> Vec<u8> {
        let (kind, bytes): (u8, &[u8]) = match self {
            Self::Hello { on_pipes } => (0, &[u8::from(*on_pipes)]),
            Self::Output(Stream::Stdout, bytes) => (1, bytes),
            Self::Output(Stream::Stderr, bytes) => (2, bytes),
            Self::Exit(status) => (3, &[*status]),
            Self::Displaced => (4, &[]),
            Self::Input(bytes) => (5, bytes),
            Self::EndOfInput => (6, &[]),
        };
        let len = u16::try_from(bytes.len()).expect("a sender splits what is longer");
        [&[kind][..], &len.to_le_bytes(), bytes].concat()
    }

    fn decode(kind: u8, bytes: &[u8]) -> io::Result<Self> {
        Ok(match (kind, bytes) {
            (0, &[on_pipes]) => Self::Hello { on_pipes: on_pipes != 0 },
            (1, _) => Self::Output(Stream::Stdout, bytes.into()),
            (2, _) => Self::Output(Stream::Stderr, bytes.into()),
            (3, &[status]) => Self::Exit(status),
            (4, []) => Self::Displaced,
            (5, _) => Self::Input(bytes.into()),
            (6, []) => Self::EndOfInput,
            _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "it speaks another protocol")),
        })
    }
}

/// Holds what has come of frames that are not yet taken.
#[derive(Default)]
pub(in crate::cli) struct Decoder(Vec<u8>);

impl Decoder {
    pub(in crate::cli) fn feed(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    /// The next frame, if it is whole.
    pub(in crate::cli) fn take(&mut self) -> io::Result<Option<Frame>> {
        let [kind, low, high, rest @ ..] = &self.0[..] else { return Ok(None) };
        let len = usize::from(u16::from_le_bytes([*low, *high]));
        let Some(bytes) = rest.get(..len) else { return Ok(None) };
        let frame = Frame::decode(*kind, bytes)?;
        self.0.drain(..HEADER + len);
        Ok(Some(frame))
    }

    /// Waits for the next frame. `None` if the other side has gone.
    pub(in crate::cli) fn read(&mut self, mut from: impl Read) -> io::Result<Option<Frame>> {
        let mut chunk = [0; 4096];
        loop {
            if let Some(frame) = self.take()? {
                return Ok(Some(frame));
            }
            match from.read(&mut chunk) {
                Ok(count @ 1..) => self.feed(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return Ok(None),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_arrive_whole_however_they_are_cut() {
        let frames = [
            Frame::Hello { on_pipes: true },
            Frame::Output(Stream::Stdout, vec![7; LONGEST]),
            Frame::Output(Stream::Stderr, b"\0\n".into()),
            Frame::Input(b"exit 42\n".into()),
            Frame::EndOfInput,
            Frame::Displaced,
            Frame::Exit(42),
        ];
        let bytes = Vec::from_iter(frames.iter().flat_map(Frame::encode));
        for piece in [1, 2, 4096, bytes.len()] {
            let (mut decoder, mut arrived) = (Decoder::default(), Vec::new());
            for chunk in bytes.chunks(piece) {
                decoder.feed(chunk);
                arrived.extend(std::iter::from_fn(|| decoder.take().unwrap()));
            }
            assert_eq!(arrived, frames);
        }
        assert!(Decoder::default().read(&[9, 0, 0][..]).is_err());
    }
}
