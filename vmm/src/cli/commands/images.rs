//! `bellows images`, and the flags by which `run` chooses a root.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bellows_confine::{process, relay};
use bellows_images::roots::{self, Cached, Pull, Root};
use guest_mm::ByteSize;
use indicatif::HumanDuration;

use super::{detach, print};

#[derive(Clone, Copy, clap::ValueEnum)]
enum When {
    Missing,
    Always,
    Never,
}

#[derive(clap::Args)]
#[group(id = "rooting")]
pub(super) struct Source {
    /// The root file system: a registry's image, an OCI layout, or an archive of `docker save`
    #[arg(long, value_name = "NAME", conflicts_with_all = ["root", "own_init", "no_root"])]
    image: Option<OsString>,
    /// When to ask the registry [default: missing]
    #[arg(long, value_enum, value_name = "WHEN", requires = "image")]
    pull: Option<When>,
    /// A folder as the root file system. The guest's changes stay in its memory
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["own_init", "no_root"])]
    root: Option<PathBuf>,
}

impl Source {
    pub(super) fn prepare(&self) -> Result<Option<Root>> {
        let pull = match self.pull {
            // A command that is run again has done that already.
            Some(When::Always) if !relay::has_moved() && detach::name().is_none() => Pull::Always,
            Some(When::Never) => Pull::Never,
            _ => Pull::Missing,
        };
        let image = self.image.as_ref().map(|name| Root::of_image(name, pull));
        image.or_else(|| self.root.as_deref().map(Root::of_folder)).transpose()
    }
}

#[derive(clap::Args)]
#[group(id = "images")]
pub(in crate::cli) struct Flags {
    /// Get these images anew, and list only them
    #[arg(long, value_name = "NAME", num_args = 1.., conflicts_with = "remove")]
    pull: Vec<OsString>,
    /// Remove these, by name or id. Running guests and snapshots keep theirs
    #[arg(long, value_name = "NAME", num_args = 1..)]
    remove: Vec<String>,
    /// Print one JSON object for each image
    #[arg(long)]
    json: bool,
}

fn line(image: &Cached) -> String {
    let age = (SystemTime::UNIX_EPOCH + Duration::from_secs(image.made)).elapsed().unwrap_or_default();
    let (size, age) = (ByteSize::new(image.bytes).to_string(), format!("{} ago", HumanDuration(age)));
    format!("{:.12}  {size:>9}  {age:<14}  {}", image.id, image.names.join(", ").replace(char::is_control, "?"))
}

pub(super) fn images(Flags { pull, remove, json }: Flags) -> Result<u8> {
    let show = |verb: &str, image: &Cached| {
        print(if json { serde_json::to_string(image)? } else { format!("{verb}{}", line(image)) });
        anyhow::Ok(())
    };
    if !remove.is_empty() {
        return remove.iter().try_for_each(|name| show("removed ", &roots::remove(name)?)).map(|()| 0);
    }
    let pulled = pull.iter().map(|name| Ok(Root::of_image(name, Pull::Always)?.id)).collect::<Result<Vec<_>>>()?;
    let images = roots::list()?;
    if images.is_empty() && !json {
        process::notice("the cache has no image: `bellows run --image NAME` gets one");
    }
    images.iter().filter(|it| pulled.is_empty() || pulled.contains(&it.id)).try_for_each(|it| show("", it)).map(|()| 0)
}
