//! The flag that binds a guest to the host's NUMA nodes.

use crate::config::NumaConfig;

#[derive(clap::Args)]
#[group(id = "binding")]
pub(super) struct Flags {
    /// The host's NUMA node for each of the guest's, such as 0,1, or `none`. A guest that has run before keeps its own without this
    #[arg(long, value_name = "LIST", value_parser = parse)]
    host_nodes: Option<NumaConfig>,
}

fn parse(text: &str) -> Result<NumaConfig, &'static str> {
    let numbers = text.split(',').filter(|_| text != "none").map(|number| number.trim().parse());
    let numbers = numbers.collect::<Result<_, _>>();
    numbers.map(NumaConfig::bound_to).map_err(|_| "give numbers with commas between them, such as 0,1, or `none`")
}

impl Flags {
    pub(super) fn section(&self) -> Option<NumaConfig> {
        self.host_nodes.clone()
    }
}
