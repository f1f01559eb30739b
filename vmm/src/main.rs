//! The `bellows` command.

fn main() {
    bellows_vmm::cli::main()
}
