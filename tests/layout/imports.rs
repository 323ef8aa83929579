//! Which files of a crate import which, read from their text.

use std::collections::{BTreeMap, BTreeSet};

/// A module's path within its crate, such as `["graph", "node"]`.
type Module = Vec<String>;

/// The paths that one file names, as written.
#[derive(Default)]
struct Names {
    /// From its `use` declarations, by the name that each brings in. A glob's name is `*`.
    imports: Vec<(String, Vec<String>)>,
    /// Written out in its code.
    inline: Vec<Vec<String>>,
}

pub struct Crate(BTreeMap<Module, Names>);

impl Crate {
    /// From each file's path below `src/`, and its text.
    pub fn new<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let read = |(path, text): (&str, &str)| {
            let parts = path.trim_end_matches(".rs").split('/');
            let module = parts.filter(|part| !["mod", "lib"].contains(part)).map(String::from);
            (module.collect(), names(text))
        };
        Self(files.into_iter().map(read).collect())
    }

    /// The groups of files that import each other. What a file imports from the modules that hold
    /// it does not count.
    pub fn circles(&self) -> BTreeSet<Vec<String>> {
        let edges: BTreeMap<_, _> = self.0.keys().map(|it| (it, self.imported_by(it))).collect();
        let reachable = |start: &Module| {
            let mut found = BTreeSet::new();
            let mut pending = Vec::from_iter(&edges[start]);
            while let Some(next) = pending.pop() {
                if found.insert(next) {
                    pending.extend(&edges[next]);
                }
            }
            found
        };
        let reach: BTreeMap<_, _> = self.0.keys().map(|it| (it, reachable(it))).collect();
        let circle = |module: &Module| -> Vec<_> {
            let members = reach[module].iter().filter(|other| reach[**other].contains(module));
            members.map(|member| member.join("/")).collect()
        };
        self.0.keys().map(circle).filter(|circle| !circle.is_empty()).collect()
    }

    fn imported_by(&self, module: &Module) -> BTreeSet<Module> {
        let names = &self.0[module];
        let paths = names.imports.iter().map(|(_, path)| path).chain(&names.inline);
        let homes = paths.filter_map(|path| self.home(module, path));
        homes.filter(|home| !module.starts_with(home)).collect()
    }

    /// The file that defines what `path` names, through any re-exports. `None` in another crate.
    fn home(&self, from: &Module, path: &[String]) -> Option<Module> {
        let mut module = from.clone();
        for (index, name) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" | "*" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ => {
                    let imports = &self.0.get(&module)?.imports;
                    let source = imports.iter().find(|(it, source)| it == name && source[0] != *it);
                    return match source {
                        Some((_, source)) => {
                            self.home(&module, &[source, &path[index + 1..]].concat())
                        }
                        None => (index > 0).then_some(module),
                    };
                }
            }
        }
        self.0.contains_key(&module).then_some(module)
    }
}

/// All that comes before a file's own tests.
pub fn without_tests(text: &str) -> &str {
    text.split("#[cfg(test)]\nmod tests {").next().unwrap()
}

fn names(text: &str) -> Names {
    let lines = without_tests(text).lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut names = Names::default();
    let mut declaration = String::new();
    for line in lines {
        let words: Vec<_> = line.split_whitespace().collect();
        match words[..] {
            ["use", ..] => declaration = words[1..].join(" "),
            [first, "use", ..] if first.starts_with("pub") => declaration = words[2..].join(" "),
            _ if !declaration.is_empty() => declaration += line,
            _ => {
                let paths = line.split(|it: char| !(it.is_alphanumeric() || "_:".contains(it)));
                names.inline.extend(paths.filter(|path| path.contains("::")).map(segments));
            }
        }
        if declaration.ends_with(';') {
            names.imports.extend(expand(&std::mem::take(&mut declaration)));
        }
    }
    names
}

/// Spells out `a::{b, c::d as e};`.
fn expand(declaration: &str) -> Vec<(String, Vec<String>)> {
    let mut imports = Vec::new();
    let mut prefixes = Vec::new();
    for piece in declaration.split_inclusive(['{', '}', ',', ';']) {
        let (item, delimiter) = piece.split_at(piece.len() - 1);
        let (item, alias) = item.split_once(" as ").unwrap_or((item, ""));
        if delimiter == "{" {
            prefixes.push(segments(item));
        } else if !item.trim().is_empty() {
            let mut path = [prefixes.concat(), segments(item)].concat();
            path.pop_if(|last| last == "self");
            let name = if alias.is_empty() { path.last().unwrap() } else { alias.trim() };
            imports.push((name.to_owned(), path));
        }
        if delimiter == "}" {
            prefixes.pop();
        }
    }
    imports
}

fn segments(path: &str) -> Vec<String> {
    path.split(':').map(str::trim).filter(|part| !part.is_empty()).map(String::from).collect()
}
