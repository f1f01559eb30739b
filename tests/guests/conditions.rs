//! How a run of the tests is set up, and what a test demands of that. `.ci/full` sets the variables.

use std::env::var_os;

use bellows_tests::is_long;

/// The Debian suite whose kernel the hosts boot, if not the usual one.
pub fn suite() -> Option<String> {
    std::env::var("BELLOWS_TEST_SUITE").ok()
}

/// If not, the hosts refuse the system call and have no such device, as in a container.
pub fn has_userfaultfd() -> bool {
    var_os("BELLOWS_TEST_NO_USERFAULTFD").is_none()
}

/// The paging mode of a test that holds under any: managed paging, wherever there is that.
pub fn best_paging() -> &'static str {
    if has_userfaultfd() { "managed" } else { "auto" }
}

/// The major and minor version of this machine's Linux.
pub fn linux() -> (u32, u32) {
    let about = rustix::system::uname();
    let mut numbers = about.release().to_str().unwrap().split(['.', '-', '+']).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// Where one is not met, the test is listed as ignored, with the reason.
#[derive(Clone, Copy)]
pub enum Need {
    /// Minutes.
    Time,
    /// The static build of the monitor alone, which `.ci/run` makes.
    StaticBuild,
    Userfaultfd,
    /// At least this version on the host.
    Linux(u32, u32),
}

impl Need {
    /// Why it is not met on this emulated host.
    pub fn unmet(self) -> Option<String> {
        match self {
            Self::Time => (!is_long()).then(|| "only with BELLOWS_TEST_LONG".into()),
            Self::StaticBuild => var_os("BELLOWS_STATIC").is_none().then(|| "only with BELLOWS_STATIC".into()),
            Self::Userfaultfd => (!has_userfaultfd()).then(|| "needs userfaultfd".into()),
            Self::Linux(major, minor) => (linux() < (major, minor)).then(|| format!("needs Linux {major}.{minor}")),
        }
    }
}
