//! Where the definitions in a source file start, by tree-sitter.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use tree_sitter::{Language, Node, ParseOptions, Parser};

/// Longer files are generated, and parsing takes many times their size in memory.
const MOST_BYTES: usize = 1 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(2);
const DEFINITIONS: [&str; 5] = ["_item", "_definition", "_declaration", "_declarator", "type_spec"];
/// These hold definitions without being one.
const WRAPPERS: [&str; 6] = [
    "export_statement",
    "decorated_definition",
    "lexical_declaration",
    "type_declaration",
    "ambient_declaration",
    "expression_statement",
];
const CONTAINERS: [&str; 6] = ["impl", "trait", "mod_", "class", "interface", "module"];

pub fn language(extension: &str) -> Option<Language> {
    Some(Language::new(match extension {
        "rs" => tree_sitter_rust::LANGUAGE,
        "py" | "pyi" => tree_sitter_python::LANGUAGE,
        "js" | "mjs" | "cjs" | "jsx" => tree_sitter_javascript::LANGUAGE,
        "ts" | "mts" | "cts" => tree_sitter_typescript::LANGUAGE_TYPESCRIPT,
        "tsx" => tree_sitter_typescript::LANGUAGE_TSX,
        "go" => tree_sitter_go::LANGUAGE,
        _ => return None,
    }))
}

/// The line of each, from 0 and with the comments above it, and its name after those around it.
pub fn definitions(language: &Language, text: &str) -> Option<Vec<(usize, String)>> {
    let (mut parser, began, mut found) = (Parser::new(), Instant::now(), Vec::new());
    parser.set_language(language).ok().filter(|()| text.len() <= MOST_BYTES)?;
    let mut in_time =
        |_: &_| if began.elapsed() < TIME_LIMIT { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let options = ParseOptions::new().progress_callback(&mut in_time);
    let tree =
        parser.parse_with_options(&mut |at, _| text.as_bytes().get(at..).unwrap_or_default(), None, Some(options))?;
    collect(tree.root_node(), "", 0, text, &mut found);
    Some(found)
}

fn collect(parent: Node, outer: &str, depth: usize, text: &str, found: &mut Vec<(usize, String)>) {
    let mut remarks: Option<(usize, usize)> = None;
    for node in parent.named_children(&mut parent.walk()) {
        let start = node.start_position().row;
        let start = remarks.take().filter(|(_, end)| end + 1 >= start).map_or(start, |(first, _)| first);
        if ["comment", "attribute", "decorator"].iter().any(|kind| node.kind().contains(kind)) {
            remarks = Some((start, node.end_position().row - usize::from(node.end_position().column == 0)));
        } else if let Some((definition, name)) = defined(node, text, 0) {
            let title = if outer.is_empty() { name.into() } else { format!("{outer} > {name}") };
            found.push((start, title.clone()));
            let holds_more = depth < 4 && CONTAINERS.iter().any(|kind| definition.kind().contains(kind));
            definition
                .child_by_field_name("body")
                .filter(|_| holds_more)
                .inspect(|body| collect(*body, &title, depth + 1, text, found));
        }
    }
}

fn defined<'a>(node: Node<'a>, text: &'a str, depth: usize) -> Option<(Node<'a>, &'a str)> {
    let kind = node.kind();
    if WRAPPERS.contains(&kind) && depth < 4 {
        return node.named_children(&mut node.walk()).find_map(|inner| defined(inner, text, depth + 1));
    }
    let name = node.child_by_field_name(if kind == "impl_item" { "type" } else { "name" })?;
    let is_definition = kind == "internal_module" || DEFINITIONS.iter().any(|ending| kind.ends_with(ending));
    Some((node, crate::text::head(text.get(name.byte_range())?, 100))).filter(|_| is_definition)
}
