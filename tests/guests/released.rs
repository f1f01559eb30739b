//! Files that a release has written. They must never change.
//!
//! `format-1.tar.gz` has a full snapshot of the [counter](crate::counter) at 1 with its working set and its disk,
//! and a diff on that at 2. It is an archive because the holes of a diff count.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use bellows_tests::state_file;
use serde_json::json;

use crate::lab::*;
use crate::saved::{Saved, assert_refused, pager};

// The guest has seen processor features that an older KVM does not offer.
crate::tests![i12_a_snapshot_a_diff_and_a_working_set_of_the_first_release_restore_whole[Userfaultfd, Linux(6, 12)]];

fn i12_a_snapshot_a_diff_and_a_working_set_of_the_first_release_restore_whole() {
    let folder = scratch();
    let [full, diff, new] = ["full", "diff", "new"].map(|name| Saved::at(&folder, name));
    fs::write(folder.path().join("archive"), include_bytes!("../fixtures/format-1.tar.gz")).unwrap();
    assert!(Command::new("tar").args(["-xzf", "archive"]).current_dir(&folder).status().unwrap().success());
    // The emulated host's TSC runs at this machine's rate, and cannot be scaled.
    Guest::counter(|command| command, &[]).api.send("PUT /snapshot/create", new.create(json!({ "pause": true })));
    let rate = state_file::body(&fs::read(&new.state).unwrap())["machine"]["vcpus"][0]["tsc_khz"].clone();
    for state in [&full.state, &diff.state] {
        let changed = state_file::changed(&fs::read(state).unwrap(), |body| {
            body["machine"]["vcpus"][0]["tsc_khz"] = rate.clone();
        });
        fs::write(state, changed).unwrap();
    }
    let disk = json!({ "drive_overrides": [{ "drive_id": "data", "path_on_host": folder.path().join("disk") }] });
    let set = folder.path().join("full.working-set");
    let with_set = crate::saved::with(disk.clone(), json!({ "working_set_path": set }));

    assert_eq!(full.restore("auto", with_set.clone()).count_up(), 2);
    // That release recorded a set from whatever the memory file held, so its pages are not believed.
    File::options().write(true).open(&set).unwrap().write_all_at(&[0xff; 9 << 12], 4096).unwrap();
    let mut prefetched = full.restore("managed", with_set);
    // Two of its pages are zeros, which no set holds.
    assert_eq!((prefetched.count(), prefetched.api.figure("faults")), (1, 2));
    drop(prefetched);

    let (merged, mut guest) =
        (Saved { state: diff.state.clone(), ..full.clone() }, Guest::unstarted(|command| command));
    assert_refused(&guest, "PUT /snapshot/load", diff.load(disk.clone()), "a diff alone");
    diff.lay_over(&full, usize::MAX);
    let _pager = pager(&folder, &merged, "");
    guest.api.send("PUT /snapshot/load", merged.through_handler(&folder, disk.clone()));
    assert_eq!(guest.count_up(), 3);

    // Today's diffs build on it.
    guest.api.send("PUT /snapshot/create", merged.create(json!({ "snapshot_type": "Diff", "pause": true })));
    drop(guest);
    assert_eq!(merged.restore("auto", json!({})).count(), 3);
}
