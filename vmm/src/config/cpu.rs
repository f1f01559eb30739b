//! A CPU template of the user's, in Firecracker's form.

use bellows_arch::template::{self, LeafChange, Named, Template};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::or_default;
use super::{ConfigError, MachineConfig};

/// Changes to what a new guest sees of its processors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CpuConfig {
    /// The numbers of capabilities that KVM must have. One after a `!` has no effect.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<Capability>>")]
    kvm_capabilities: Vec<Capability>,
    /// Changes to CPUID.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<CpuidModifier>>")]
    cpuid_modifiers: Vec<CpuidModifier>,
    /// Changes to the values with which model-specific registers start.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<MsrModifier>>")]
    msr_modifiers: Vec<MsrModifier>,
}

/// Changes to one subleaf.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CpuidModifier {
    leaf: Number,
    subleaf: Number,
    /// KVM's flags for the entry, which stay as the host has them.
    #[schemars(range(max = u32::MAX))]
    flags: u32,
    modifiers: Vec<RegisterModifier>,
    /// For the reader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RegisterModifier {
    register: Register,
    bitmap: Bitmap<32>,
    /// For the reader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MsrModifier {
    addr: Number,
    bitmap: Bitmap<64>,
    /// For the reader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    comment: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// A number after `0x` or `0b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("examples" = ["0x7"]))]
struct Number(u32);

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read = |(start, radix)| u32::from_str_radix(text.strip_prefix(start)?, radix).ok();
        let number = [("0x", 16), ("0b", 2)].into_iter().find_map(read);
        number.map(Self).ok_or_else(|| format!("{text:?} is no number of 32 bits after 0x or 0b"))
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        format!("{:#x}", number.0)
    }
}

/// From the highest bit to the lowest: `0` clears it, `1` sets it, and `x` leaves it as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("examples" = ["0b0xx_xxxx"]))]
struct Bitmap<const WIDTH: usize>(template::Bitmap<WIDTH>);

impl<const WIDTH: usize> TryFrom<String> for Bitmap<WIDTH> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

impl<const WIDTH: usize> From<Bitmap<WIDTH>> for String {
    fn from(bitmap: Bitmap<WIDTH>) -> Self {
        bitmap.0.to_string()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("examples" = ["171", "!56"]))]
struct Capability {
    number: u32,
    is_required: bool,
}

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = text.strip_prefix('!').unwrap_or(&text).parse();
        let number = number.map_err(|_| format!("{text:?} is no capability, which is a decimal number"))?;
        Ok(Self { number, is_required: !text.starts_with('!') })
    }
}

impl From<Capability> for String {
    fn from(Capability { number, is_required }: Capability) -> Self {
        format!("{}{number}", if is_required { "" } else { "!" })
    }
}

impl CpuConfig {
    pub(crate) fn required_capabilities(&self) -> impl Iterator<Item = u32> {
        self.kvm_capabilities.iter().filter(|it| it.is_required).map(|it| it.number)
    }

    pub(crate) fn template(&self) -> Template {
        let leaves = self.cpuid_modifiers.iter().flat_map(|leaf| {
            leaf.modifiers.iter().map(|change| LeafChange {
                function: leaf.leaf.0,
                index: leaf.subleaf.0,
                register: change.register as usize,
                bitmap: change.bitmap.0,
            })
        });
        Template {
            leaves: leaves.collect(),
            msrs: self.msr_modifiers.iter().map(|it| (it.addr.0, it.bitmap.0)).collect(),
        }
    }
}

impl MachineConfig {
    pub(crate) fn named_template(&self) -> Result<Option<Named>, ConfigError> {
        let Some(name) = self.cpu_template.as_ref().filter(|&name| name != "None") else { return Ok(None) };
        let names = Named::ALL.map(|named| named.to_string());
        let refusal =
            || ConfigError::Value(format!("cpu_template cannot be {name:?}: choose {} or None", names.join(", ")));
        names.iter().position(|known| known == name).map(|place| Some(Named::ALL[place])).ok_or_else(refusal)
    }
}
