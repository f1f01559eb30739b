//! Goes by a stream's first bytes, since archives name no media type and manifests do not always name the right one.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::{Result, bail};
use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER: usize = 128 << 10;

#[derive(PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Also returns the bytes that it has read.
    pub fn of(stream: &mut impl Read) -> Result<(Self, Vec<u8>)> {
        let mut start = Vec::new();
        stream.take(10).read_to_end(&mut start)?;
        let compression = match start[..] {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
                bail!("it is compressed with xz or bzip2, and only gzip and zstd are supported")
            }
            _ => Self::None,
        };
        Ok((compression, start))
    }
}

pub fn decompress<'s>(mut stream: impl Read + 's) -> Result<Box<dyn Read + 's>> {
    let (compression, start) = Compression::of(&mut stream)?;
    let input = BufReader::with_capacity(BUFFER, Cursor::new(start).chain(stream));
    Ok(match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(input))),
        Compression::Zstd => Box::new(Zstd { input, frame: FrameDecoder::new() }),
    })
}

/// Layers that can be pulled in parts have many frames, and skippable ones among them.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let step = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, step).map_err(io::Error::other)?;
                continue;
            }
            if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match self.frame.reset(&mut self.input) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut self.input.by_ref().take(length.into()), &mut io::sink())?;
                }
                started => started.map_err(io::Error::other)?,
            }
        }
        self.frame.read(into)
    }
}
