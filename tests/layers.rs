//! The top-level modules of a package import each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// By module, the modules that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

fn braced(token: Option<&TokenTree>) -> Option<Vec<TokenTree>> {
    match token? {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group.stream().into_iter().collect()),
        _ => None,
    }
}

/// Drops the items that only tests have, since a test may build whatever it needs.
fn without_tests(tokens: TokenStream) -> Vec<TokenTree> {
    let (mut kept, mut tokens) = (Vec::new(), tokens.into_iter());
    while let Some(token) = tokens.next() {
        let text = if is(kept.last(), "#") { token.to_string().replace(' ', "") } else { String::new() };
        if text == "[cfg(test)]" || text.starts_with("[cfg(all(test,") {
            tokens.find(|token| is(Some(token), ";") || braced(Some(token)).is_some());
        } else {
            kept.push(token);
        }
    }
    kept
}

fn read(file: &Path) -> Vec<TokenTree> {
    without_tests(fs::read_to_string(file).unwrap().parse().unwrap())
}

fn source_of(module: &Path) -> PathBuf {
    Some(module.with_extension("rs")).filter(|file| file.exists()).unwrap_or(module.join("mod.rs"))
}

/// The first word of each path in `a::b` or `{a::b, c}`.
fn first_words(tree: &[TokenTree]) -> Vec<String> {
    match braced(tree.first()) {
        Some(list) => list.split(|token| is(Some(token), ",")).flat_map(first_words).collect(),
        None => Vec::from_iter(tree.first().map(TokenTree::to_string)),
    }
}

/// Notes what `tokens` take from the package's root. They are the `module` that lies `depth` levels below that.
fn scan(tokens: &[TokenTree], module: &Path, depth: usize, names: &mut BTreeSet<String>) {
    for (at, token) in tokens.iter().enumerate() {
        let rest = &tokens[at..];
        let steps_up = rest.chunks(3).take_while(|step| is(step.first(), "super") && is(step.get(1), ":")).count();
        if is(Some(token), "crate") && is(rest.get(1), ":") {
            names.extend(first_words(&rest[3..]));
        } else if steps_up == depth {
            names.extend(first_words(&rest[3 * depth..]));
        } else if is(Some(token), "mod") && is(rest.get(2), ";") {
            let attributes = tokens[..at].rchunks(2).take_while(|pair| is(pair.first(), "#"));
            let path = attributes.map(|pair| pair[1].to_string()).find(|attribute| attribute.starts_with("[path"));
            let inner = match path.as_ref().and_then(|attribute| attribute.split('"').nth(1)) {
                Some(file) => module.with_file_name(file),
                None => module.join(rest[1].to_string()),
            };
            scan(&read(&source_of(&inner)), &inner, depth + 1, names);
        } else if let TokenTree::Group(group) = token {
            let is_a_module = at >= 2 && is(tokens.get(at - 2), "mod");
            scan(&without_tests(group.stream()), module, depth + usize::from(is_a_module), names);
        }
    }
}

fn graph(sources: &Path) -> Graph {
    let root = read(&sources.join("lib.rs"));
    let declarations = root.windows(3).filter(|words| is(words.first(), "mod") && is(words.get(2), ";"));
    let modules = BTreeSet::from_iter(declarations.map(|words| words[1].to_string()));
    // A name that the root exports belongs to the module that it comes from.
    let mut homes = BTreeMap::from_iter(modules.iter().map(|module| (module.clone(), module.clone())));
    for item in root.split(|token| is(Some(token), ";")) {
        let path = item.iter().skip_while(|token| !is(Some(token), "use")).skip(1);
        let text = TokenStream::from_iter(path.cloned()).to_string();
        let mut words =
            text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|it| !it.is_empty());
        if let Some(home) = words.find(|&word| word != "crate").filter(|&home| modules.contains(home)) {
            words.for_each(|name| _ = homes.entry(name.into()).or_insert(home.into()));
        }
    }
    let used_by = |module: &String| {
        let (path, mut names) = (sources.join(module), BTreeSet::new());
        scan(&read(&source_of(&path)), &path, 1, &mut names);
        assert!(!names.contains("*"), "{path:?} imports all of the root, which hides what it uses");
        names.iter().filter_map(|name| homes.get(name)).filter(|&home| home != module).cloned().collect()
    };
    modules.iter().map(|module| (module.clone(), used_by(module))).collect()
}

/// What is left once every module is gone that uses no other, or that no other uses.
fn circles(mut graph: Graph) -> Graph {
    loop {
        let used = BTreeSet::from_iter(graph.values().flatten().cloned());
        let is_outside = |(module, uses): &(&String, &BTreeSet<_>)| uses.is_empty() || !used.contains(*module);
        let Some(module) = graph.iter().find(is_outside).map(|(module, _)| module.clone()) else { return graph };
        graph.remove(&module);
        graph.values_mut().for_each(|uses| _ = uses.remove(&module));
    }
}

#[test]
fn no_package_has_a_circle_of_imports() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let sources = fs::read_dir(root).unwrap().map(|package| package.unwrap().path().join("src"));
    let graphs =
        BTreeMap::from_iter(sources.filter(|it| it.join("lib.rs").exists()).map(|it| (it.clone(), graph(&it))));
    assert!(graphs[&root.join("vmm/src")]["api"].contains("vm"));
    let found =
        Vec::from_iter(graphs.into_iter().map(|(it, graph)| (it, circles(graph))).filter(|it| !it.1.is_empty()));
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let circle = |import: &str| {
        let sources = tempfile::tempdir().unwrap();
        fs::create_dir(sources.path().join("low")).unwrap();
        let files = [
            ("lib.rs", "mod high; mod low; pub use high::Thing;"),
            ("high.rs", "use crate::low;"),
            ("low/mod.rs", "mod inner;"),
            ("low/inner.rs", import),
        ];
        files.into_iter().for_each(|(name, text)| fs::write(sources.path().join(name), text).unwrap());
        !circles(graph(sources.path())).is_empty()
    };
    for import in ["use crate::{a::b, high::c};", "use super::super::high;", "fn f() { m!(crate::Thing) }"] {
        assert!(circle(import), "{import}");
    }
    for import in ["use super::high;", "// crate::high", "#[cfg(test)] mod tests { use crate::Thing; }"] {
        assert!(!circle(import), "{import}");
    }
}
