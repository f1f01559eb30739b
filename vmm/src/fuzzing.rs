//! The private parsers, for the fuzz targets. Nothing here is stable, and nothing opens a path that its input names.

use std::path::Path;
use std::sync::Arc;

use bellows_confine::broker::Copies;
use bellows_confine::process::one_line;
use bellows_migration::{Migration, Stream};
use serde_json::Value;

use crate::api::{self, Monitor};
use crate::config::VmConfig;
use crate::migration::IncomingDisks;
use crate::snapshot::{self, State};
use crate::vm;

/// The routes' description, which has an example of each body.
pub fn openapi() -> Value {
    api::openapi()
}

/// Reads a config file, and works out what a start would from it.
pub fn config(text: &[u8]) -> Result<VmConfig, String> {
    let config = VmConfig::parse(text).map_err(|error| one_line(&error))?;
    let regions = vm::regions(&config);
    assert!(regions.is_sorted_by(|one, next| one.range.end() <= next.range.start()), "{regions:?} overlap");
    let (line, given) = (config.command_line(), config.boot_source.boot_args.as_deref().unwrap_or_default());
    assert!(given.split_whitespace().all(|word| line.contains(word)), "{line:?} has lost a word of {given:?}");
    Ok(config)
}

/// Puts the header of a state file before `body`.
pub fn seal(body: &[u8]) -> Vec<u8> {
    snapshot::seal(body)
}

/// Reads a state file as a restore does before it needs KVM, and writes it anew.
pub fn state(file: &[u8]) -> Result<Vec<u8>, String> {
    let State { moment, snapshot_type, manifest, base, disk_folders, .. } = State::decode(file)?;
    assert!(!moment.machine.summary().is_empty());
    moment.machine.check_fit(&moment.config).map_err(|error| one_line(&error))?;
    Ok(State::encode(&moment, snapshot_type, (&manifest, base.as_ref()), disk_folders))
}

/// Takes rounds of a guest's disks, of which only `data` is expected, at `path`. That goes with the result.
pub fn disks<'a>(migration: &'a Migration, path: &Path) -> impl FnMut(&mut Stream) -> anyhow::Result<()> + use<'a> {
    let (mut disks, mut made) =
        (IncomingDisks::new(migration, &[], [("data".into(), path.into())].into()), Copies::default());
    move |stream| disks.take_round(stream, &mut made)
}

/// The API of a monitor whose VM cannot start.
pub struct Api(Arc<Monitor>);

impl Default for Api {
    fn default() -> Self {
        Self(Monitor::new("fuzz".into(), Default::default(), |_, _| anyhow::bail!("no VM starts here")))
    }
}

impl Api {
    /// A call that would open what its body names is only parsed.
    pub fn call(&self, method: &str, path: &str, body: &[u8]) -> Result<Option<String>, String> {
        api::call_harmlessly(&self.0, method, path, body).map_err(|error| one_line(&*error))
    }

    /// What the calls have configured.
    pub fn config(&self) -> Value {
        let text = self.call("GET", "/vm/config", b"").ok().flatten().expect("it is always there");
        serde_json::from_str(&text).expect("it is JSON")
    }
}
