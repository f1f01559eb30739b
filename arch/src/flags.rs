//! The feature flags of CPUID that Bellows knows, and which of them a guest may be offered.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

pub(crate) const XSAVE_LEAF: u32 = 0xd;
pub(crate) const EAX: usize = 0;
pub(crate) const EBX: usize = 1;
pub(crate) const ECX: usize = 2;
pub(crate) const EDX: usize = 3;

/// Each register of flags as leaf, subleaf and register, and the names of its bits from the lowest.
///
/// Naming a flag offers it, so name one only if it has no state, or if a snapshot holds that state. A name after `-` is
/// known and hidden. `?` is hidden, as is every bit after the last word. No guest depends on a `!`: it says that
/// something is absent, or only that a string instruction is fast (ERMS, FSRM, FZRM, FSRS and FSRC) or IBRS preferred.
///
/// | Hidden | Why |
/// |---|---|
/// | `shstk`, `ibt` | The shadow stack's pointer is not saved, and the two share their registers. |
/// | `bus_lock_detect` | It is switched on in `DEBUGCTL`, which older hosts leave out of their list of MSRs. |
/// | `waitpkg` | A vCPU would idle on the host's core without an exit. Firecracker hides it too. |
/// | `vmx`, `svm`, `sgx`, `fred`, `apx` | Their state is not saved. |
/// | `pdcm`, `dts`, `dtes64`, `arch_lbr`, `intel_pt`, `ibs`, `perfctr_core` | Counters and traces belong to one model. |
const TABLE: [(u32, u32, usize, &str); 21] = [
    (
        1,
        0,
        ECX,
        "sse3 pclmulqdq -dtes64 -monitor -ds_cpl -vmx -smx -est -tm2 ssse3 -cid -sdbg fma cx16 -xtpr -pdcm ? pcid -dca \
         sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx f16c rdrand hypervisor",
    ),
    (
        1,
        0,
        EDX,
        "fpu vme de pse tsc msr pae mce cx8 apic ? sep mtrr pge mca cmov pat pse36 -pn clflush ? -dts -acpi mmx fxsr \
         sse sse2 ss ht",
    ),
    (6, 0, EAX, "? ? arat"),
    (
        7,
        0,
        EBX,
        "fsgsbase tsc_adjust -sgx bmi1 hle avx2 ! smep bmi2 ! invpcid rtm -cqm ! mpx -rdt_a avx512f avx512dq rdseed \
         adx smap avx512ifma ? clflushopt clwb -intel_pt avx512pf avx512er avx512cd sha_ni avx512bw avx512vl",
    ),
    (
        7,
        0,
        ECX,
        "? avx512vbmi umip pku ospke -waitpkg avx512_vbmi2 -shstk gfni vaes vpclmulqdq avx512_vnni avx512_bitalg -tme \
         avx512_vpopcntdq ? la57 ? ? ? ? ? rdpid ? -bus_lock_detect cldemote ? movdiri movdir64b ? -sgx_lc",
    ),
    (
        7,
        0,
        EDX,
        "? ? avx512_4vnniw avx512_4fmaps ! ? ? ? avx512_vp2intersect ? md_clear ? ? ? serialize ? tsxldtrk ? ? \
         -arch_lbr -ibt ? amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d arch_capabilities ? ssbd",
    ),
    (
        7,
        1,
        EAX,
        "sha512 sm3 sm4 ? avx_vnni avx512_bf16 ? cmpccxadd ? ? ! ! ! ? ? ? ? -fred ? wrmsrns ? amx_fp16 ? avx_ifma ? ? lam",
    ),
    (7, 1, ECX, ""),
    (
        7,
        1,
        EDX,
        "? ? ? ? avx_vnni_int8 avx_ne_convert ? ? amx_complex ? avx_vnni_int16 ? ? ? prefetchiti ? ? ? ? avx10 ? -apx",
    ),
    (7, 2, EDX, "intel_psfd ipred_ctrl rrsba_ctrl ddpd_u bhi_ctrl mcdt_no"),
    (
        XSAVE_LEAF,
        0,
        EAX,
        "x87_state sse_state avx_state mpx_bounds_state mpx_control_state avx512_mask_state avx512_upper_state \
         avx512_high_state ? pkru_state ? ? ? ? ? ? ? amx_config_state amx_data_state -apx_state",
    ),
    (XSAVE_LEAF, 0, EDX, ""),
    (XSAVE_LEAF, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves xfd"),
    // The supervisor's components, none of which is in the area that KVM hands out.
    (XSAVE_LEAF, 1, ECX, "? ? ? ? ? ? ? ? ? ? ? -cet_user_state -cet_kernel_state"),
    (
        0x4000_0001,
        0,
        EAX,
        "kvmclock kvm_nop_io_delay ? kvmclock2 kvm_async_pf kvm_steal_time kvm_pv_eoi kvm_pv_unhalt ? kvm_pv_tlb_flush \
         kvm_async_pf_vmexit kvm_pv_send_ipi kvm_poll_control kvm_pv_sched_yield kvm_async_pf_int ? ? ? ? ? ? ? ? ? \
         kvmclock_stable",
    ),
    (
        0x8000_0001,
        0,
        ECX,
        "lahf_lm cmp_legacy -svm -extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw -ibs xop ? ? ? ? fma4 ? ? \
         ? ? tbm topoext -perfctr_core",
    ),
    (
        0x8000_0001,
        0,
        EDX,
        "fpu vme de pse tsc msr pae mce cx8 apic ? syscall mtrr pge mca cmov pat pse36 ? ? nx ? mmxext mmx fxsr fxsr_opt \
         pdpe1gb rdtscp ? lm 3dnowext 3dnow",
    ),
    (0x8000_0007, 0, EDX, "? ? ? ? ? ? ? ? invariant_tsc"),
    (
        0x8000_0008,
        0,
        EBX,
        "clzero ? xsaveerptr ? ? ? ? ? ? wbnoinvd ? ? amd_ibpb ? amd_ibrs amd_stibp ? amd_stibp_always_on ! \
         amd_ibrs_same_mode ! ? ? ? amd_ssbd virt_ssbd amd_ssb_no ? amd_psfd btc_no amd_ibpb_ret",
    ),
    (
        0x8000_0021,
        0,
        EAX,
        "no_nested_data_bp wrmsr_base_ns lfence_rdtsc ? ? verw_clear null_sel_clr_base ? autoibrs no_smm_ctl ! ! ? ? ? ? \
         ? ? ? ? amd_prefetchi ? ? ? ? ? ? sbpb ibpb_brtype srso_no srso_user_kernel_no",
    ),
    (0x8000_0021, 0, ECX, "? tsa_sq_no tsa_l1_no ? ? ? ? tsa_fill_no"),
];

pub(crate) fn register_of(leaf: &mut Leaf, register: usize) -> &mut u32 {
    [&mut leaf.eax, &mut leaf.ebx, &mut leaf.ecx, &mut leaf.edx][register]
}

/// One register of flags.
#[derive(Clone, Copy)]
pub(crate) struct Flags {
    pub(crate) function: u32,
    pub(crate) index: u32,
    pub(crate) register: usize,
    words: &'static str,
}

impl Flags {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        TABLE.into_iter().map(|(function, index, register, words)| Self { function, index, register, words })
    }

    fn word(self, bit: usize) -> &'static str {
        self.words.split_whitespace().nth(bit).unwrap_or("?")
    }

    /// The bits whose words pass `test`.
    pub(crate) fn mask(self, test: impl Fn(&str) -> bool) -> u32 {
        self.words.split_whitespace().zip(0..32).map(|(word, bit)| u32::from(test(word)) << bit).sum()
    }

    pub(crate) fn offered(self) -> u32 {
        self.mask(|word| !word.starts_with(['?', '-']))
    }

    pub(crate) fn hints(self) -> u32 {
        self.mask(|word| word == "!")
    }

    /// A bit for people: its place, and its name if it has one.
    pub(crate) fn describe(self, bit: usize) -> String {
        let register = ["eax", "ebx", "ecx", "edx"][self.register];
        let place = format!("leaf {:#x}.{} {register} bit {bit}", self.function, self.index);
        match self.word(bit) {
            "?" | "!" => place,
            name => format!("{} ({place})", name.trim_start_matches('-')),
        }
    }
}
