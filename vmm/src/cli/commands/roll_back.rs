//! `bellows restore --into`.

use std::time::Instant;

use anyhow::{Context, Result};
use bellows_confine::process;
use serde_json::Value;

use super::arguments::Selector;
use super::folder::Files;
use super::print;
use crate::config::SnapshotRollback;

pub(super) fn roll_back(id: String, files: &Files) -> Result<u8> {
    let (api, start) = (Selector { id: Some(id.clone()), api_sock: None }.find()?, Instant::now());
    let [snapshot_path, mem_file_path] = [&files.state, &files.memory].map(std::path::absolute);
    let request = SnapshotRollback { snapshot_path: snapshot_path?, mem_file_path: mem_file_path?, resume_vm: None };
    let body = serde_json::to_value(request).with_context(|| format!("the API cannot name {:?}", files.state))?;
    let drives = || api.get::<Value>("/vm/config").map(|mut config| config["drives"].take());
    let before = drives()?;
    api.put_and_wait("/snapshot/rollback", &body)?;
    print(format_args!("rolled {id} back in {:.1?}", start.elapsed()));
    // A guest that was saved just before its end may have gone already.
    for now in drives().unwrap_or_default().as_array().into_iter().flatten().filter(|it| it["is_read_only"] != true) {
        let earlier = before.as_array().into_iter().flatten().find(|it| it["drive_id"] == now["drive_id"]);
        if let Some(earlier) = earlier.map(|it| &it["path_on_host"]).filter(|&path| *path != now["path_on_host"]) {
            process::notice(format_args!(
                "the guest's writes now go to {}, and {earlier} stays as it is",
                now["path_on_host"]
            ));
        }
    }
    Ok(0)
}
