//! Unpacks Debian's packages into a folder, without root and without touching the system's apt state.
//! apt checks their signatures as usual. A kernel and busybox can also come from a [`Mirror`], which needs no apt.

mod ext4;
mod mirror;
mod origin;
mod system;
mod tree;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::process::{self, Progress};

pub use mirror::{Keyring, MIRROR_VARIABLE, Mirror};
pub use origin::Origin;
pub use system::System;
pub use tree::Tree;

/// The system's own hooks and extra indexes are no part of this.
const SETTINGS: &str = r#"#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
Acquire::Languages "none";
Acquire::Retries "3";
APT::Update::Error-Mode "any";
APT::Sandbox::User "root";
Debug::NoLocking "true";
Dir::Etc::sourceparts "/dev/null";
Dir::Cache::pkgcache "pkgcache.bin";
"#;

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().to_owned();
    let done = process::tie(command).env("LC_ALL", "C").output().with_context(|| format!("cannot run {program:?}"))?;
    if !done.status.success() {
        bail!("{program:?} failed: {}", complaint(&String::from_utf8_lossy(&done.stderr)));
    }
    Ok(done.stdout)
}

fn complaint(errors: &str) -> &str {
    errors.lines().find(|line| line.starts_with("E: ")).or(errors.lines().last()).unwrap_or("no reason given")
}

/// The name of a Debian suite, such as `trixie-backports`. It is safe in a file's name and in a line of apt's sources.
#[derive(Clone)]
pub struct Suite(String);

impl FromStr for Suite {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|letter| letter.is_ascii_lowercase());
        ensure!(name.len() <= 64 && name.split('-').all(is_word), "name a Debian suite, such as trixie-backports");
        Ok(Self(name.into()))
    }
}

impl Suite {
    pub fn name(&self) -> &str {
        &self.0
    }
}

fn source(mirror: &str, suite: &str) -> String {
    format!("deb [arch=amd64] {mirror} {suite} main\n")
}

/// The name of this machine's release, if that is Debian 12 or later.
fn host_codename() -> Option<String> {
    let about = fs::read_to_string("/etc/os-release").ok()?;
    let field = |name: &str| about.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches('"')));
    let too_old =
        field("VERSION_ID=").and_then(|version| version.parse().ok()).is_some_and(|version: u32| version < 12);
    field("VERSION_CODENAME=").filter(|_| field("ID=") == Some("debian") && !too_old).map(String::from)
}

/// This machine's Debian release, and where apt gets it.
pub struct Release {
    mirror: String,
    sources: String,
    /// Debian 12 has Linux 6.12 under a name of its own, and QEMU 10 in its backports.
    bookworm: bool,
}

impl Release {
    pub fn detect() -> Result<Self> {
        let name = &*host_codename().context("this machine does not run Debian 12 or later")?;
        let listed =
            output(Command::new("apt-get").args(["update", "--print-uris"])).ok().context("there is no apt here")?;
        let listed = String::from_utf8_lossy(&listed);
        let mirror = |suite: &str| {
            let index = format!("/dists/{suite}/InRelease'");
            listed.lines().find_map(|line| Some(line.strip_prefix('\'')?.split_once(&index)?.0))
        };
        let main = mirror(name).with_context(|| format!("apt has no source for {name}"))?;
        let (bookworm, security) = (name == "bookworm", format!("{name}-security"));
        let suites = [
            Some((main, name)),
            mirror(&security).zip(Some(&*security)),
            bookworm.then_some((main, "bookworm-backports")),
        ];
        let sources = suites.into_iter().flatten().map(|(mirror, suite)| source(mirror, suite));
        Ok(Self { mirror: main.into(), sources: sources.collect(), bookworm })
    }
}

/// An apt with lists and downloads of its own.
pub struct Apt {
    release: Release,
    folder: PathBuf,
}

impl Apt {
    pub fn new(scratch: &Path) -> Result<Self> {
        Self::of(Release::detect()?, "", scratch)
    }

    /// One that knows only `suite` and the release that it adds to, on this machine's mirror.
    pub fn for_suite(suite: &Suite, scratch: &Path) -> Result<Self> {
        let mirror = Release::detect()?.mirror;
        let base = suite.name().split_once('-').map(|(base, _)| base);
        let sources = base.into_iter().chain([suite.name()]).map(|suite| source(&mirror, suite)).collect();
        let preference = format!("APT::Default-Release \"{}\";\n", suite.name());
        Self::of(Release { mirror, sources, bookworm: false }, &preference, scratch)
    }

    fn of(release: Release, more_settings: &str, scratch: &Path) -> Result<Self> {
        let apt = Self { release, folder: scratch.join("apt") };
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(apt.folder.join(folder))?;
        }
        fs::write(apt.folder.join("sources.list"), &apt.release.sources)?;
        fs::write(apt.folder.join("apt.conf"), [SETTINGS, more_settings].concat())?;
        apt.fetch("reading Debian's package lists", &["update"])?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.join("archives")).arg("-c").arg(self.folder.join("apt.conf"));
        for (option, path) in
            [("Dir::Etc::sourcelist=", "sources.list"), ("Dir::State::lists=", "lists"), ("Dir::Cache=", "")]
        {
            let mut setting = std::ffi::OsString::from(option);
            setting.push(self.folder.join(path));
            command.arg("-o").arg(setting);
        }
        command
    }

    fn fetch(&self, title: &str, arguments: &[&str]) -> Result<()> {
        let (progress, errors) = (Progress::new(title), self.folder.join("errors"));
        let mut command = self.command("apt-get");
        command.args(["-q", "-y", "-o", "APT::Status-Fd=1"]).args(arguments).env("LC_ALL", "C");
        let mut child = process::tie(&mut command).stdout(Stdio::piped()).stderr(fs::File::create(&errors)?).spawn()?;
        for line in BufReader::new(child.stdout.take().expect("it was piped")).lines().map_while(Result::ok) {
            if let Some(percent) =
                line.strip_prefix("dlstatus:").and_then(|rest| rest.split(':').nth(1)?.parse::<f64>().ok())
            {
                progress.set(percent / 100.0);
            }
        }
        if !child.wait()?.success() {
            bail!("apt failed while {title}: {}", complaint(&fs::read_to_string(errors)?));
        }
        Ok(())
    }

    fn downloads(&self) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.folder.join("archives"))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "deb"));
        paths.sort();
        Ok(paths)
    }

    fn unpack_downloads(&self, into: &Path) -> Result<()> {
        for path in self.downloads()? {
            output(Command::new("dpkg-deb").arg("-x").args([&path, into]))?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Unpacks these packages, and what they need that this machine lacks.
    pub fn unpack_program(&self, title: &str, packages: &[&str], into: &Path) -> Result<()> {
        let mut arguments = vec!["install", "--download-only", "--reinstall", "--no-install-recommends"];
        if self.release.bookworm {
            arguments.extend(["-t", "bookworm-backports"]);
        }
        self.fetch(&format!("downloading {title}"), &[&arguments, packages].concat())?;
        self.unpack_downloads(into)
    }

    /// Unpacks these packages, and all that they need.
    pub fn unpack_root(&self, title: &str, packages: &[&str], into: &Path) -> Result<()> {
        let arguments = ["install", "--download-only", "--no-install-recommends", "-o", "Dir::State::status=/dev/null"];
        self.fetch(&format!("downloading {title}"), &[&arguments, packages].concat())?;
        self.unpack_downloads(into)
    }
}
