//! The `bellows` command, as the tests run it.

fn main() {
    bellows_vmm::cli::main()
}
