//! What a guest is offered on processors that no test can run on.
//!
//! The tables are no dumps. They are written out from the bit numbers in Linux's `cpufeatures.h`, after the rules by
//! which its `arch/x86/kvm/cpuid.c` fills `KVM_GET_SUPPORTED_CPUID`, and have only the leaves that matter here.

use bellows_arch::features::{self, Mismatch};
use bellows_arch::template::{Bitmap, LeafChange, Named, Template, Unfit};
use bellows_arch::{Topology, VcpuId, cpuid};
use kvm_bindings::kvm_cpuid_entry2 as Leaf;

/// Leaf, subleaf, and register from EAX to EDX.
type Place = (u32, u32, usize);

const BASIC_ECX: Place = (1, 0, 2);
const SEVEN_EBX: Place = (7, 0, 1);
const SEVEN_ECX: Place = (7, 0, 2);
const SEVEN_EDX: Place = (7, 0, 3);
const COMPONENTS: Place = (0xd, 0, 0);
const AREA_BYTES: Place = (0xd, 0, 2);
const SUPERVISOR_COMPONENTS: Place = (0xd, 1, 2);
const AMD_ECX: Place = (0x8000_0001, 0, 2);
const AMX_FLAGS: [u32; 3] = [22, 24, 25];

#[derive(Clone, Debug, Default, PartialEq)]
struct Table(Vec<Leaf>);

fn mask(bits: &[u32]) -> u32 {
    bits.iter().map(|bit| 1 << bit).sum()
}

impl Table {
    fn get(&self, (function, index, register): Place) -> u32 {
        let leaf = self.0.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or(0, |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx][register])
    }

    fn set(mut self, (function, index, register): Place, value: u32) -> Self {
        let at = self.0.iter().position(|leaf| (leaf.function, leaf.index) == (function, index)).unwrap_or_else(|| {
            self.0.push(Leaf { function, index, ..Leaf::default() });
            self.0.len() - 1
        });
        let leaf = &mut self.0[at];
        *[&mut leaf.eax, &mut leaf.ebx, &mut leaf.ecx, &mut leaf.edx][register] = value;
        self
    }

    fn with(self, place: Place, bits: &[u32]) -> Self {
        let value = self.get(place) | mask(bits);
        self.set(place, value)
    }

    fn with_component(self, number: u32, offset: u32, bytes: u32) -> Self {
        let table = self.with(COMPONENTS, &[number]).set((0xd, number, 0), bytes).set((0xd, number, 1), offset);
        table.set(AREA_BYTES, offset + bytes)
    }

    fn subleaves(&self, function: u32) -> Vec<u32> {
        self.0.iter().filter(|leaf| leaf.function == function).map(|leaf| leaf.index).collect()
    }

    /// What the first vCPU sees if nothing is held back: the most that a restore accepts.
    fn possible(&self) -> Self {
        Self(cpuid::for_vcpu(&self.0, Topology::new(1, false).unwrap(), VcpuId::BOOT))
    }

    fn offered(&self) -> Self {
        Self(cpuid::offered(&self.0, "")).possible()
    }

    /// The flags at `place` that a new guest does not get.
    fn hidden(&self, place: Place) -> Vec<u32> {
        let bits = self.get(place) & !self.offered().get(place);
        (0..32).filter(|bit| bits >> bit & 1 != 0).collect()
    }
}

/// What recent servers of both vendors have, up to AVX-512 and protection keys.
fn server(vendor: &[u8; 12], avx512_at: u32) -> Table {
    let word = |index: usize| u32::from_le_bytes(vendor.as_chunks().0[index]);
    Table::default()
        .set((0, 0, 1), word(0))
        .set((0, 0, 3), word(1))
        .set((0, 0, 2), word(2))
        .with(BASIC_ECX, &[0, 1, 9, 12, 13, 17, 19, 20, 21, 22, 23, 25, 26, 28, 29, 30])
        .with(SEVEN_EBX, &[0, 1, 3, 5, 7, 8, 9, 10, 16, 17, 18, 19, 20, 21, 23, 24, 28, 29, 30, 31])
        .with(SEVEN_ECX, &[1, 2, 3, 6, 8, 9, 10, 11, 12, 14, 16, 22])
        .with(SEVEN_EDX, &[4, 26, 27, 28, 29, 31])
        .with((0xd, 1, 0), &[0, 1, 2, 3])
        .with(COMPONENTS, &[0, 1])
        .with_component(2, 576, 256)
        .with_component(5, avx512_at, 64)
        .with_component(6, avx512_at + 64, 512)
        .with_component(7, avx512_at + 576, 1024)
        .with_component(9, avx512_at + 1600, 8)
        .with((0x4000_0001, 0, 0), &[0, 1, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 24])
        .with((0x8000_0001, 0, 3), &[11, 20, 26, 27, 29])
}

/// Sapphire Rapids without the permission for AMX, on Linux 6.4 or later.
fn intel() -> Table {
    server(b"GenuineIntel", 1088)
        .with(BASIC_ECX, &[2, 5, 15]) // DTES64, VMX, PDCM
        .with(SEVEN_EBX, &[2]) // SGX
        .with(SEVEN_ECX, &[5, 24, 25, 27, 28, 30]) // WAITPKG, bus locks, CLDEMOTE, MOVDIRI, MOVDIR64B, SGX_LC
        .with(SEVEN_EDX, &[10, 14, 16, 23])
        .with(SEVEN_EDX, &AMX_FLAGS)
        .with((0xd, 1, 0), &[4]) // XFD
        .with((0x12, 0, 0), &[0, 1])
        .set((0x1d, 0, 0), 1)
        .set((0x1d, 1, 0), 1024 << 16 | 8192)
        .set((0x1e, 0, 1), 64 << 8 | 16)
}

/// The same on Linux 5.17 to 6.3.
fn intel_with_half_of_amx() -> Table {
    intel().with_component(17, 2752, 64)
}

fn intel_with_amx() -> Table {
    intel_with_half_of_amx().with_component(18, 2816, 8192)
}

/// What Linux 6.18 adds on both vendors.
fn with_shadow_stacks(table: Table) -> Table {
    table.with(SEVEN_ECX, &[7]).with(SUPERVISOR_COMPONENTS, &[11, 12]).set((0xd, 11, 0), 16).set((0xd, 12, 0), 24)
}

fn intel_with_shadow_stacks() -> Table {
    with_shadow_stacks(intel_with_amx()).with(SEVEN_EDX, &[20])
}

/// Genoa on Linux 6.18.
fn amd() -> Table {
    with_shadow_stacks(server(b"AuthenticAMD", 832))
        .with(AMD_ECX, &[0, 1, 2, 4, 5, 6, 7, 8, 9, 22, 23])
        .with((0x8000_0008, 0, 1), &[0, 2, 9, 12, 14, 15, 17, 24, 25, 28, 30])
        .with((0x8000_000a, 0, 3), &[0, 1, 3])
        .with((0x8000_0021, 0, 0), &[0, 1, 2, 5, 6, 8, 9, 27, 28])
        .with((0x8000_0021, 0, 2), &[1, 2])
        .with((0x8000_0022, 0, 0), &[0])
}

#[test]
fn amx_is_offered_whole_or_not_at_all() {
    let (host, offered) = (intel_with_amx(), intel_with_amx().offered());
    assert_eq!((host.hidden(SEVEN_EDX), host.hidden(COMPONENTS), host.hidden((0xd, 1, 0))), (vec![], vec![], vec![]));
    assert_eq!((offered.get(AREA_BYTES), offered.subleaves(0x1d)), (11_008, vec![0, 1]));
    for host in [intel(), intel_with_half_of_amx()] {
        let offered = host.offered();
        assert_eq!(host.hidden(SEVEN_EDX), AMX_FLAGS);
        assert_eq!((offered.get(COMPONENTS), offered.get(AREA_BYTES)), (mask(&[0, 1, 2, 5, 6, 7, 9]), 2696));
        assert_eq!([0x1d, 0x1e].map(|function| offered.subleaves(function).len()), [0, 0]);
        assert!(!offered.subleaves(0xd).contains(&17));
    }
}

#[test]
fn i12_intel_hides_shadow_stacks_and_all_else_whose_state_is_not_saved() {
    let host = intel_with_shadow_stacks();
    assert_eq!([BASIC_ECX, SEVEN_EBX].map(|place| host.hidden(place)), [vec![2, 5, 15], vec![2]]);
    assert_eq!([SEVEN_ECX, SEVEN_EDX].map(|place| host.hidden(place)), [vec![5, 7, 24, 30], vec![20]]);
    assert_eq!(host.hidden(SUPERVISOR_COMPONENTS), [11, 12]);
    assert_eq!(host.offered(), intel_with_amx().offered());
    assert!(host.offered().subleaves(0x12).is_empty());
}

#[test]
fn i12_amd_hides_shadow_stacks_and_keeps_its_mitigations() {
    let host = amd();
    let places = host.0.iter().flat_map(|leaf| (0..4).map(|register| (leaf.function, leaf.index, register)));
    let hidden = places.map(|place| (place, host.hidden(place))).filter(|(_, bits)| !bits.is_empty());
    let expected = [
        (SEVEN_ECX, vec![7]),
        (SUPERVISOR_COMPONENTS, vec![11, 12]),
        (AMD_ECX, vec![2, 23]),
        ((0xd, 11, 0), vec![4]),
        ((0xd, 12, 0), vec![3, 4]),
        ((0x8000_000a, 0, 3), vec![0, 1, 3]),
        ((0x8000_0022, 0, 0), vec![0]),
    ];
    assert_eq!(Vec::from_iter(hidden), expected);
}

#[test]
fn i12_flags_components_and_leaves_of_the_future_are_hidden() {
    let today = intel_with_amx().set((0, 0, 0), 0x24).set((7, 0, 0), 2).set((7, 1, 0), 0).set((7, 1, 3), 0);
    let future = (today.clone().set((0, 0, 0), 0x30).set((7, 0, 0), 3))
        .with(SEVEN_ECX, &[15, 31])
        .with((7, 1, 0), &[17, 31])
        .with((7, 1, 1), &[0])
        .with((7, 1, 2), &[0])
        .with((7, 1, 3), &[21])
        .with((7, 3, 0), &[0])
        .with((0xd, 0, 3), &[30])
        .with((0xd, 1, 3), &[0])
        .with((0x1e, 1, 0), &[8])
        .with((0x30, 0, 0), &[0])
        .with((0x4000_0001, 0, 0), &[20])
        .with((0x4000_0002, 0, 0), &[0])
        .with((0x8000_0030, 0, 1), &[0])
        .set((0xd, 62, 0), 64)
        .with_component(20, 11_008, 4096);
    assert_eq!(future.offered(), today.offered());
}

#[test]
fn a_guest_that_saw_all_of_a_host_still_restores_there() {
    for host in [intel_with_amx(), intel_with_shadow_stacks(), amd()] {
        for saved in [host.possible(), host.offered()] {
            assert_eq!(features::check(&saved.0, &host.possible().0), Ok(()));
        }
    }
    // It was saved by a process without the permission.
    assert_eq!(features::check(&intel().possible().0, &intel_with_amx().possible().0), Ok(()));
}

#[test]
fn what_is_hidden_ties_no_guest_to_its_host() {
    let (newer, older) = (intel_with_shadow_stacks(), intel_with_amx().possible());
    assert_eq!(features::check(&newer.offered().0, &older.0), Ok(()));
    let Err(Mismatch::Features(lacking)) = features::check(&newer.possible().0, &older.0) else { panic!("it fits") };
    assert_eq!(lacking[..2], ["shstk (leaf 0x7.0 ecx bit 7)", "ibt (leaf 0x7.0 edx bit 20)"]);
}

#[test]
fn the_brand_is_firecrackers() {
    let brand = |host: Table, name| features::brand(&cpuid::offered(&host.set((0x8000_0002, 0, 0), 0).0, name));
    assert_eq!(
        brand(intel(), "Intel(R) Xeon(R) Platinum 8259CL CPU @ 2.50GHz"),
        "Intel(R) Xeon(R) Processor @ 2.50GHz"
    );
    assert_eq!(brand(intel(), "Intel(R) Xeon(R) Platinum 8488C"), "Intel(R) Xeon(R) Processor");
    assert_eq!(brand(amd(), "AMD EPYC 9R14 96-Core Processor"), "AMD EPYC");
}

/// What the first vCPU sees, and the flags that have stayed off.
fn under(template: &Template, host: &Table) -> (Table, Vec<String>) {
    let mut leaves = cpuid::offered(&host.0, "");
    let left_off = template.apply(&mut leaves, &host.0).unwrap();
    (Table(leaves).possible(), left_off)
}

fn custom(changes: &[(Place, &str)]) -> Template {
    let change = |&((function, index, register), bitmap): &(Place, &str)| LeafChange {
        function,
        index,
        register,
        bitmap: bitmap.parse().unwrap(),
    };
    Template { leaves: changes.iter().map(change).collect(), msrs: Vec::new() }
}

fn ice_lake() -> Table {
    let table = server(b"GenuineIntel", 1088).set((1, 0, 0), 0x6_06a6).with((1, 0, 3), &[7, 12]);
    table.with((0x8000_0008, 0, 1), &[9]).with(AMD_ECX, &[0, 5, 8])
}

fn cascade_lake() -> Table {
    let table = ice_lake().set((1, 0, 0), 0x5_0657).set((0x8000_0008, 0, 1), 0).set(SEVEN_ECX, mask(&[3, 11]));
    table.set(SEVEN_EBX, ice_lake().get(SEVEN_EBX) & !mask(&[21, 29]))
}

#[test]
fn a_named_template_lets_a_guest_move_to_an_older_processor() {
    let (new, old) = (ice_lake(), cascade_lake());
    let lacking = features::check(&new.offered().0, &old.possible().0).unwrap_err().to_string();
    assert!(lacking.contains("sha_ni") && lacking.contains("wbnoinvd"), "{lacking}");
    for named in [Named::T2, Named::T2CL] {
        let [(on_new, left_off), (on_old, _)] = [&new, &old].map(|host| under(&named.template(&host.0).unwrap(), host));
        assert_eq!((&on_new, left_off), (&on_old, Vec::new()), "{named}");
        assert_eq!(features::check(&on_new.0, &old.possible().0), Ok(()));
        assert_eq!((features::model(&on_new.0), on_new.get(AREA_BYTES)), ([6, 0x3f, 2], 832));
        assert_eq!(on_new.get(SEVEN_EBX), mask(&[0, 1, 3, 5, 7, 8, 9, 10, 20]));
    }
    let (ivy_bridge, _) = under(&Named::C3.template(&old.0).unwrap(), &old);
    assert_eq!((features::model(&ivy_bridge.0), ivy_bridge.get(SEVEN_EBX)), ([6, 0x3e, 4], mask(&[0, 1, 7, 9, 20])));
}

#[test]
fn a_named_template_is_refused_where_newer_features_would_get_through() {
    let (milan, sapphire_rapids) = (amd().set((1, 0, 0), 0xa0_0f11), intel().set((1, 0, 0), 0x8_06f8));
    let fitting = |host: &Table| Vec::from_iter(Named::ALL.into_iter().filter(|it| it.template(&host.0).is_ok()));
    assert_eq!(fitting(&ice_lake()), [Named::C3, Named::T2, Named::T2CL]);
    assert_eq!((fitting(&milan), fitting(&sapphire_rapids)), (vec![Named::T2A], vec![]));
    let milan = milan.with((1, 0, 3), &[7, 12]).with((0x8000_0008, 0, 1), &[19]);
    assert_eq!(under(&Named::T2A.template(&milan.0).unwrap(), &milan).1, [""; 0]);
    let said = Named::T2S.template(&ice_lake().0).unwrap_err().to_string();
    assert!(
        said.starts_with("T2S is for Skylake or Cascade Lake, and this host has GenuineIntel family 6, model 106,")
    );
}

#[test]
fn i12_a_template_turns_on_nothing_that_the_host_lacks_or_a_snapshot_would_lose() {
    let host = intel_with_shadow_stacks();
    let template = custom(&[
        (SEVEN_ECX, "0b1xxx_0xxx"),
        (AMD_ECX, "0b1xx_xxxx"),
        ((0x12, 0, 0), "0b11"),
        ((0xd, 2, 1), "0b0_1111_1111_1111"),
        (COMPONENTS, "0b0xx_xxxx_xxxx_xxxx_xxxx"),
        ((1, 0, 0), "0b0101"),
    ]);
    let host = host.with(AMD_ECX, &[0]);
    let (shown, left_off) = under(&template, &host);
    assert_eq!(left_off, ["shstk (leaf 0x7.0 ecx bit 7)", "sse4a (leaf 0x80000001.0 ecx bit 6)"]);
    assert_eq!(shown.get(SEVEN_ECX), host.offered().get(SEVEN_ECX) & !mask(&[3]));
    assert_eq!((shown.get(SEVEN_EDX) & mask(&AMX_FLAGS), shown.subleaves(0x12), shown.get((1, 0, 0))), (0, vec![], 5));
    assert_eq!(features::check(&shown.0, &host.possible().0), Ok(()));

    assert_eq!(custom(&[((7, 9, 0), "0")]).apply(&mut host.offered().0, &host.0), Err(Unfit::Leaf(7, 9)));
    let of_another_vendor = custom(&[((0, 0, 1), "0b0000")]).apply(&mut host.offered().0, &host.0);
    assert!(matches!(of_another_vendor, Err(Unfit::Unrestorable(Mismatch::Vendor { .. }))));
    let (widths, narrow) = ((0x8000_0008, 0, 0), amd().set((0x8000_0008, 0, 0), 57 << 8 | 40));
    assert_eq!(under(&custom(&[(widths, "0b0011_0000_0011_0100")]), &narrow).0.get(widths), 48 << 8 | 40);
    let with_msr = Template { msrs: vec![(0x10a, Bitmap::default())], ..Template::default() };
    assert_eq!([&[0x10a][..], &[0x10]].map(|saved| with_msr.check_msrs(saved)), [Ok(()), Err(Unfit::Msr(0x10a))]);
}

#[test]
fn a_bitmap_is_read_from_its_lowest_bit_and_written_in_full() {
    let bitmap: Bitmap<32> = "0b1_0x".parse().unwrap();
    assert_eq!([0, 0xff].map(|value| bitmap.applied_to(value)), [4, 0xfd]);
    assert_eq!(bitmap.to_string(), format!("0b{}10x", "x".repeat(29)));
    assert_eq!("1".repeat(64).parse::<Bitmap<64>>().unwrap().applied_to(0), u64::MAX);
    assert!(["0b102", "0xff", &"x".repeat(33)].iter().all(|text| text.parse::<Bitmap<32>>().is_err()));
}
