//! The source in post-copy. Its guest is paused for good, so it keeps no account: any page can be asked for again.

use std::time::Duration;

use anyhow::{Context, Result};
use bellows_confine::process::priority;
use guest_mm::{AddressSpace, Packer};

use crate::cargo::Hashes;
use crate::dialler::{Dialler, REDIAL};
use crate::message::Purpose;
use crate::{Migration, Stream, Witness};

fn serve(stream: &mut Stream, (packer, witness): (&mut Packer<'_>, &Witness), migration: &Migration) -> Result<()> {
    stream.wait_for(Duration::MAX);
    loop {
        let (pages, hashes) = Hashes::receive_wish(stream)?;
        let parcel = packer.pack(pages).context("cannot read the guest's memory");
        let parcel = parcel.and_then(|parcel| witness().map(|()| parcel));
        let parcel = parcel.inspect_err(|error| tracing::error!("{error:#}"))?;
        let sent = hashes.send(stream, &parcel)?;
        migration.lock().status.memory_bytes += sent;
    }
}

/// Answers on one stream, and on each that it dials in its place, until the migration ends.
pub(crate) fn supply(
    (space, witness): (&AddressSpace, &Witness),
    (first, purpose): (Stream, Purpose),
    dialler: &Dialler<'_>,
) {
    let (migration, mut packer, mut stream) = (&dialler.migration, space.packer(), Ok(first));
    (purpose == Purpose::Bulk).then(priority::make_way);
    loop {
        // Before the hand-over that ends the migration.
        let _ = stream
            .and_then(|mut it| serve(&mut it, (&mut packer, witness), migration))
            .map_err(|error| migration.fail(&error));
        if migration.wait_for(REDIAL, |state| state.is_over || state.custody.has_failed()) {
            return;
        }
        stream = dialler.open(purpose);
    }
}
