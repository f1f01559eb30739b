//! Roots from folders and from images. Each call of the library is made by a process of its own, which is this
//! program again, so that it has its own cache and environment, and can be killed.

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            let trial = |name: &str, test: fn()| {
                libtest_mimic::Trial::test(name.trim_start_matches("roots::"), move || {
                    test();
                    Ok(())
                })
            };
            vec![$(trial(concat!(module_path!(), "::", stringify!($name)), $name)),*]
        }
    };
}

mod folders;
mod forge;
mod layers;
mod limits;
mod local;
mod mock;
mod pulls;
mod reader;
#[path = "../../../tests/src/registry.rs"]
mod registry;
mod user;

fn main() {
    user::call_if_asked();
    let tests = [folders::tests(), layers::tests(), limits::tests(), local::tests(), pulls::tests()];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests.into_iter().flatten().collect()).exit()
}
