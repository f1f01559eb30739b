//! A kernel and busybox from a mirror, and each way in which a mirror can be wrong.

mod archive;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use archive::{Entry, Key, Package, Site, deb, sha256};
use bellows_images::debian::{Keyring, Mirror, System};
use tar::EntryType::{Link, Regular, Symlink};

const RELEASE: &str = "/debian-security/dists/bookworm-security/InRelease";
const INDEX: &str = "/debian-security/dists/bookworm-security/main/binary-amd64/Packages.xz";
const KERNEL: &str = "/debian-security/pool/linux-image-6.12.10-cloud.deb";
const FIELDS: &str = "Codename: bookworm-security\nValid-Until: Fri, 01 Jan 9999 00:00:00 UTC";
const VMLINUZ: Entry = ("./boot/vmlinuz-6.12.10-cloud", Regular, "new kernel");

fn key() -> Key {
    Key::new(1)
}

fn busybox(version: &'static str) -> Package {
    Package { name: "busybox-static", version, depends: "", deb: deb(&[("./bin/busybox", Regular, version)]) }
}

fn meta(version: &'static str, depends: &'static str) -> Package {
    Package { name: "linux-image-6.12-cloud", version, depends, deb: deb(&[]) }
}

/// The main archive has the newer busybox, and the security archive the newer kernel.
fn site_with(fields: &str, kernel: &[Entry], signer: &Key) -> Site {
    let mut site = Site::default();
    let main = [busybox("1:1.35-4"), meta("6.12.9-1", "linux-image-6.12.9-cloud (= 6.12.9-1)")];
    site.publish("debian", "bookworm", "Codename: bookworm", &main, &key());
    let depends = "kmod, initramfs-tools (>= 0.120) | dracut";
    let security = [
        busybox("1:1.35-4~deb12u1"),
        meta("6.12.10-1", "linux-image-6.12.10-cloud (= 6.12.10-1)"),
        Package { name: "linux-image-6.12.10-cloud", version: "6.12.10-1", depends, deb: deb(kernel) },
    ];
    site.publish("debian-security", "bookworm-security", fields, &security, signer);
    site
}

fn site() -> Site {
    site_with(FIELDS, &[VMLINUZ], &key())
}

/// `HOST` in `addresses` stands for the site.
fn unpack_from(addresses: &str, site: Site, scratch: &Path) -> anyhow::Result<System> {
    let keyring = Keyring::parse(&[&Key::new(3).public(), &key().public()])?;
    Mirror::new(&addresses.replace("HOST", &site.serve()), keyring)?.unpack_system("cloud", scratch)
}

fn unpack(site: Site, scratch: &Path) -> anyhow::Result<System> {
    unpack_from("http://user:secret@HOST/debian/", site, scratch)
}

#[track_caller]
fn assert_says(outcome: anyhow::Result<System>, words: &[&str]) {
    let error = format!("{:#}", outcome.err().expect("it was accepted"));
    assert!(words.iter().all(|word| error.contains(word)) && !error.contains("secret"), "{error}");
}

/// Nothing is written either.
#[track_caller]
fn assert_refused(site: Site, words: &[&str]) {
    let scratch = tempfile::tempdir().unwrap();
    assert_says(unpack(site, scratch.path()), words);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

fn changed(path: &str, change: impl FnOnce(&mut Vec<u8>)) -> Site {
    let mut site = site();
    change(site.file(path));
    site
}

#[test]
fn the_newest_kernel_and_busybox_of_both_archives_are_unpacked() {
    let scratch = tempfile::tempdir().unwrap();
    let system = unpack(site(), scratch.path()).unwrap();
    assert_eq!(system.release, "6.12.10-cloud");
    assert_eq!(fs::read_to_string(system.bzimage().unwrap()).unwrap(), "new kernel");
    let busybox = system.busybox().unwrap();
    assert_eq!(fs::read_to_string(&busybox).unwrap(), "1:1.35-4");
    assert_ne!(busybox.metadata().unwrap().permissions().mode() & 0o100, 0);
}

#[test]
fn the_security_archive_can_be_elsewhere() {
    let moved = || {
        let files = site().files.into_iter().map(|(path, file)| (path.replace("/debian-security/", "/fixes/"), file));
        Site { files: files.collect(), breaks: 0 }
    };
    assert_refused(moved(), &[RELEASE, "404 Not Found", "BELLOWS_DEBIAN_MIRROR"]);
    unpack_from("http://HOST/debian http://HOST/fixes", moved(), tempfile::tempdir().unwrap().path()).unwrap();
}

#[test]
fn a_wrong_address_is_refused() {
    for (addresses, cause) in [("HOST/debian", "http://"), ("file:///debian", "http://"), (" ", "one address or two")] {
        assert_says(unpack_from(addresses, site(), tempfile::tempdir().unwrap().path()), &[cause]);
    }
}

#[test]
fn a_mirror_that_is_being_updated_has_the_index_by_its_hash() {
    let mut site = site();
    let index = std::mem::replace(site.file(INDEX), b"the next index".into());
    site.files.insert(INDEX.replace("Packages.xz", &format!("by-hash/SHA256/{}", sha256(&index))), index);
    unpack(site, tempfile::tempdir().unwrap().path()).unwrap();
}

#[test]
fn a_transfer_that_breaks_off_is_tried_three_more_times() {
    unpack(Site { breaks: 3, ..site() }, tempfile::tempdir().unwrap().path()).unwrap();
    assert_refused(Site { breaks: 4, ..site() }, &["InRelease", "broke off"]);
}

#[test]
fn a_release_that_another_key_has_signed_is_refused() {
    let stranger = Key::new(2);
    let fingerprint = format!("{:X}", Keyring::parse(&[&stranger.public()]).unwrap().fingerprints().next().unwrap());
    assert_refused(site_with(FIELDS, &[VMLINUZ], &stranger), &[RELEASE, "none of Debian's archive keys", &fingerprint]);
}

#[test]
fn a_changed_release_is_refused() {
    let change = |file: &mut Vec<u8>| *file = String::from_utf8_lossy(file).replace("Jan 9999", "Jan 9993").into();
    assert_refused(changed(RELEASE, change), &[RELEASE, "changed since it was signed"]);
}

#[test]
fn text_outside_the_signature_is_refused() {
    let unsigned = [RELEASE, "not a signed file"];
    assert_refused(changed(RELEASE, |file| *file = FIELDS.into()), &unsigned);
    assert_refused(changed(RELEASE, |file| *file = [b"Codename: sid\n\n", &file[..]].concat()), &unsigned);
    assert_refused(changed(RELEASE, |file| file.extend(b"\nCodename: sid\n")), &unsigned);
}

#[test]
fn an_expired_release_is_refused() {
    let until = |date| site_with(&format!("Codename: bookworm-security\nValid-Until: {date}"), &[VMLINUZ], &key());
    assert_refused(until("Sat, 01 Jan 2000 00:00:00 UTC"), &[RELEASE, "expired on Sat, 01 Jan 2000"]);
    assert_refused(until("further notice"), &[RELEASE, "further notice"]);
}

#[test]
fn the_release_of_another_suite_is_refused() {
    assert_refused(
        site_with("Codename: bookworm", &[VMLINUZ], &key()),
        &[RELEASE, "bookworm, not of bookworm-security"],
    );
}

#[test]
fn a_changed_index_is_refused() {
    assert_refused(changed(INDEX, |file| file[40] ^= 1), &[INDEX, "its SHA-256 is"]);
}

#[test]
fn a_changed_truncated_or_lengthened_package_is_refused() {
    assert_refused(changed(KERNEL, |file| file[30] ^= 1), &[KERNEL, "its SHA-256 is"]);
    assert_refused(changed(KERNEL, |file| file.truncate(100)), &[KERNEL, "ends after 100 of"]);
    assert_refused(changed(KERNEL, |file| file.push(0)), &[KERNEL, "longer than"]);
}

#[test]
fn an_entry_that_reaches_outside_is_refused() {
    let outside = tempfile::tempdir().unwrap();
    let victim = outside.path().join("victim");
    fs::write(&victim, "untouched").unwrap();
    let absolute = victim.to_str().unwrap();
    let packages: [&[Entry]; 4] = [
        &[("../../victim", Regular, "changed")],
        &[(absolute, Regular, "changed")],
        &[("door", Symlink, "../.."), ("door/victim", Regular, "changed")],
        &[("twin", Link, "../../victim")],
    ];
    for entries in packages {
        let scratch = tempfile::tempdir_in(outside.path()).unwrap();
        let outcome = unpack(site_with(FIELDS, entries, &key()), scratch.path());
        assert_says(outcome, &["linux-image-6.12.10-cloud", entries.last().unwrap().0, "outside"]);
        assert_eq!(fs::read_to_string(&victim).unwrap(), "untouched");
    }
}

#[test]
fn the_built_in_keys_are_those_that_sign_debian_12_and_13() {
    let known = Vec::from_iter(Keyring::debian().unwrap().fingerprints().map(|key| format!("{key:X}")));
    let expected = [
        "B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8",
        "4CB50190207B4758A3F73A796ED0E7B82643E131",
        "05AB90340C0C5E797F44A8C8254CF3B5AEC0A8F0",
        "B0CAB9266E8C3929798B3EEEBDE6D2B9216EC7A8",
        "4D64FEC119C2029067D6E791F8D2585B8783D481",
        "04B54C3CDCA79751B16BC6B5225629DF75B188BD",
        "B8E5F13176D2A7A75220028078DBA3BC47EF2265",
        "5E04A1E3223A19A20706E20F9904613D4CCE68C6",
        "89C87ACEA5DD6B8E6A7068808E9F831205B4BA95",
        "41587F7DB8C774BCCF131416762F67A0B2C39DE4",
    ];
    assert_eq!(known, expected);
}

/// The file is Debian's own, signed with an RSA subkey. Its name is checked after its signature, and before its date.
#[test]
fn the_built_in_keys_accept_the_signature_of_a_real_release() {
    let real = include_str!("bookworm-security.InRelease");
    let forged = real.replace("Codename: bookworm-security", "Codename: bookworm");
    for (release, verdict) in [(real, "it is the release of bookworm-security"), (&forged, "changed since")] {
        let site = Site { files: [("/dists/bookworm/InRelease".into(), release.into())].into(), breaks: 0 };
        let mirror = Mirror::new(&format!("http://{}", site.serve()), Keyring::debian().unwrap()).unwrap();
        assert_says(mirror.unpack_system("cloud", tempfile::tempdir().unwrap().path()), &[verdict]);
    }
}
