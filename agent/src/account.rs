//! Who a command runs as: `USER` or `USER:GROUP`, each a name or a number, as in an image's settings.

use core::ffi::CStr;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::sys;

/// Further ones are left out.
const MOST_GROUPS: usize = 256;

#[derive(Clone, Copy)]
pub struct Account {
    pub user: Uid,
    pub group: Gid,
    pub home: &'static str,
    /// Its name, if it gets the groups that list that.
    member: Option<&'static str>,
}

fn table(path: &CStr) -> &'static str {
    str::from_utf8(sys::map_file(path).unwrap_or_default()).unwrap_or_default()
}

fn field(line: &str, place: usize) -> &str {
    line.split(':').nth(place).unwrap_or_default()
}

/// All ones would mean "unchanged" to the kernel.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl Account {
    /// `None` if a name is not in the guest's tables. A number need not be.
    pub fn find(wanted: Option<&CStr>) -> Option<Self> {
        Self::find_in(wanted.map_or(Ok(""), CStr::to_str).ok()?, table(c"/etc/passwd"), table(c"/etc/group"))
    }

    fn find_in(wanted: &str, users: &'static str, groups: &str) -> Option<Self> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if matches!(user, "" | "root") { "0" } else { user };
        let line = users.lines().find(|line| field(line, if number(user).is_some() { 2 } else { 0 }) == user);
        let id = number(user).or_else(|| number(field(line?, 2)))?;
        let group_id = match group {
            "" => line.map_or(Some(0), |line| number(field(line, 3)))?,
            _ => number(group).or_else(|| number(field(groups.lines().find(|line| field(line, 0) == group)?, 2)))?,
        };
        let home = line.map(|line| field(line, 5)).filter(|home| !home.is_empty());
        Some(Self {
            user: Uid::from_raw(id),
            group: Gid::from_raw(group_id),
            home: home.unwrap_or(if id == 0 { "/root" } else { "/" }),
            member: line.map(|line| field(line, 0)).filter(|_| group.is_empty()),
        })
    }

    pub fn assume(self) -> sys::Result {
        let lists_it = |line: &&str| field(line, 3).split(',').any(|name| Some(name) == self.member);
        let others = table(c"/etc/group").lines().filter(lists_it).filter_map(|line| number(field(line, 2)));
        let mut groups = [self.group; MOST_GROUPS];
        let count = groups[1..].iter_mut().zip(others).map(|(place, id)| *place = Gid::from_raw(id)).count();
        set_thread_groups(&groups[..=count])?;
        Ok(set_thread_gid(self.group).and_then(|()| set_thread_uid(self.user))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_must_be_listed_and_numbers_need_not() {
        let (users, groups) = ("root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:\n", "staff:x:50:app\n");
        let find =
            |wanted| Account::find_in(wanted, users, groups).map(|it| (it.user.as_raw(), it.group.as_raw(), it.home));
        assert_eq!(
            ["", "app", "1000"].map(find),
            [(0, 0, "/root"), (1000, 100, "/home/app"), (1000, 100, "/home/app")].map(Some)
        );
        assert_eq!(["app:staff", "7:8", "7"].map(find), [(1000, 50, "/home/app"), (7, 8, "/"), (7, 0, "/")].map(Some));
        assert_eq!(["nobody", "app:wheel", "4294967295"].map(find), [None; 3]);
    }
}
