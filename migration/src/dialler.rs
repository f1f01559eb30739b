//! Opens a source's streams.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;

use crate::courtesy::Courtesy;
use crate::message::{Hello, LAPSE, Purpose, STALL, Session, VERSION};
use crate::stream::{BULK, STATE, broken};
use crate::{Connection, Halt, Migration, Mode, Security, Stream};

/// The pause between two tries to connect.
pub(crate) const REDIAL: Duration = Duration::from_millis(200);

/// Gives a new socket to the destination.
pub type Dial<'a> = &'a (dyn Fn() -> io::Result<OwnedFd> + Sync);

pub(crate) struct Dialler<'a> {
    pub(crate) migration: Migration,
    dial: Dial<'a>,
    security: Security,
    session: Session,
    mode: Mode,
}

impl<'a> Dialler<'a> {
    pub(crate) fn new(migration: &Migration, (dial, security): (Dial<'a>, Security), mode: Mode) -> Result<Self> {
        Ok(Self { migration: migration.clone(), dial, security, session: Session::random()?, mode })
    }

    pub(crate) fn open(&self, purpose: Purpose) -> Result<Stream> {
        self.open_until(purpose, self.migration.halt())
    }

    pub(crate) fn open_until(&self, purpose: Purpose, halt: Halt) -> Result<Stream> {
        let silence = if purpose == Purpose::Verdict { LAPSE } else { STALL };
        let connection =
            Connection::new((self.dial)().map_err(broken)?, &self.security, halt, silence).map_err(broken)?;
        let mut stream = Stream::new(connection, if purpose == Purpose::Control { STATE } else { BULK });
        // A side that refuses it may have said why.
        let sent = stream.send(&Hello { bellows_migration: VERSION, session: self.session, purpose }, &[]);
        stream.receive::<()>().and(sent)?;
        stream.courtesy = ((purpose, self.mode) == (Purpose::Bulk, Mode::PostCopy)).then(Courtesy::default);
        Ok(stream)
    }
}
