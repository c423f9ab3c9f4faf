//! Splits a file into passages: at headings or definitions, and where that is too long, between paragraphs.

use super::index::Entry;
use super::syntax;

/// Two of them fit a context pack, and one fits a small embedding model.
pub const MOST_BYTES: usize = 800;
/// A shorter definition shares its passage with the next.
const SHORT: usize = 120;
const MOST_NAME_BYTES: usize = 200;
const PROSE: &str = "md markdown mdx txt text rst adoc org tex pdf";
const OTHER_CODE: &str = "c h cc cpp hpp cs java kt scala swift rb php lua luau sh bash sql proto";

/// Whether a file of this kind is indexed when only its folder was named.
pub fn is_known(name: &str) -> bool {
    let extension = extension(name);
    let listed = |list: &str| list.split(' ').any(|known| known == extension);
    name.starts_with("README")
        || (!name.ends_with(".min.js")
            && (listed(PROSE) || listed(OTHER_CODE) || syntax::language(&extension).is_some()))
}

fn extension(name: &str) -> String {
    name.rsplit_once('.').map_or(String::new(), |(_, extension)| extension.to_lowercase())
}

/// A PDF comes as its text, with a form feed after each page.
pub fn passages(name: &str, text: &str) -> Vec<Entry> {
    let (extension, lines) = (extension(name), text.split_inclusive('\n').collect::<Vec<_>>());
    let language = syntax::language(&extension);
    let cuts = match &language {
        Some(language) => syntax::definitions(language, text).unwrap_or_default(),
        None if extension == "pdf" => pages(&lines),
        None if OTHER_CODE.split(' ').any(|known| known == extension) => Vec::new(),
        None => headings(&lines, extension.starts_with('m')),
    };
    let stem = name.split('.').next().unwrap_or(name);
    let (mut passages, mut cuts, mut title) = (Vec::<Entry>::new(), cuts.into_iter().peekable(), stem.to_owned());
    let (mut open, mut in_code) = (false, language.is_some());
    in_code &= cuts.peek().is_some();
    for (at, line) in lines.iter().enumerate() {
        let length = passages.last().filter(|_| open).map_or(0, |passage| passage.text.len());
        while let Some((_, name)) = cuts.next_if(|(start, _)| *start <= at) {
            let name = crate::text::head(&name, MOST_NAME_BYTES);
            title = format!("{stem} > {name}");
            open &= in_code && length < SHORT;
            passages
                .last_mut()
                .filter(|_| open)
                .into_iter()
                .filter(|passage| passage.title.len() < 2 * MOST_NAME_BYTES)
                .for_each(|passage| passage.title += &format!(", {name}"));
        }
        if at == 0 || lines[at - 1].trim().is_empty() {
            let paragraph = lines[at..]
                .iter()
                .take(40)
                .take_while(|line| !line.trim().is_empty())
                .map(|line| line.len())
                .sum::<usize>();
            open &= length + paragraph <= MOST_BYTES || length < MOST_BYTES / 4;
        }
        for piece in pieces(line) {
            match passages.last_mut().filter(|passage| open && passage.text.len() + piece.len() <= MOST_BYTES) {
                Some(passage) => passage.text += piece,
                None if piece.trim().is_empty() => open = false,
                None => {
                    passages.push(Entry {
                        line: at as u32 + 1,
                        title: title.clone(),
                        text: piece.into(),
                        ..Entry::default()
                    });
                    open = true;
                }
            }
        }
    }
    passages.iter_mut().for_each(|passage| passage.text.truncate(passage.text.trim_end().len()));
    passages
}

/// A line, or the parts of one that is too long, cut after a space where there is one.
fn pieces(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let start = crate::text::head(line, MOST_BYTES);
        let end = start.rfind(' ').filter(|_| start.len() < line.len()).map_or(start.len(), |space| space + 1);
        let piece;
        (piece, line) = line.split_at(end);
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

fn pages(lines: &[&str]) -> Vec<(usize, String)> {
    let starts = lines.iter().enumerate().filter(|(_, line)| line.starts_with('\u{c}')).map(|(at, _)| at + 1);
    [0].into_iter().chain(starts).zip(1..).map(|(at, page)| (at, format!("page {page}"))).collect()
}

/// Those that start with `#`, and those that are underlined. Each comes after the ones above it.
fn headings(lines: &[&str], is_markdown: bool) -> Vec<(usize, String)> {
    let (mut found, mut above, mut styles, mut fence) = (Vec::new(), Vec::<(usize, &str)>::new(), Vec::new(), None);
    let rule = |at: usize| {
        let line = lines.get(at)?.trim_end().as_bytes();
        (line.len() >= 3 && b"=-~^*#\"".contains(&line[0]) && line.iter().all(|byte| *byte == line[0])).then(|| line[0])
    };
    for (at, line) in lines.iter().enumerate() {
        if let Some(mark) = ["```", "~~~"].into_iter().find(|mark| is_markdown && line.trim_start().starts_with(mark)) {
            fence = if fence == Some(mark) { None } else { fence.or(Some(mark)) };
            continue;
        }
        let hashes = line.bytes().take_while(|byte| *byte == b'#').count();
        let overlined = at > 0 && rule(at - 1).is_some() && rule(at - 1) == rule(at + 1);
        let (level, title) = match rule(at + 1) {
            _ if fence.is_some() || rule(at).is_some() || line.trim().is_empty() => continue,
            _ if (1..=6).contains(&hashes) && line[hashes..].starts_with(' ') => (hashes, line[hashes..].trim()),
            Some(style) if at == 0 || overlined || lines[at - 1].trim().is_empty() => {
                styles.extend(Some(style).filter(|style| !styles.contains(style)));
                (styles.iter().position(|known| *known == style).unwrap_or(0) + 1, line.trim())
            }
            _ => continue,
        };
        above.retain(|(outer, _)| *outer < level);
        above.push((level, crate::text::head(title, 100)));
        found
            .push((at - usize::from(overlined), above.iter().map(|(_, title)| *title).collect::<Vec<_>>().join(" > ")));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(name: &str, text: &str) -> Vec<String> {
        passages(name, &text.replace('@', &"x ".repeat(70)))
            .iter()
            .map(|passage| format!("{} {}", passage.line, passage.title))
            .collect()
    }

    #[test]
    fn prose_is_split_at_headings_and_not_in_code() {
        let text = "# A\ntext\n```\n# no\n```\n## B\ntext\n\nC\n===\ntext\n";
        assert_eq!(outline("n.md", text), ["1 n > A", "6 n > A > B", "9 n > C"]);
    }

    #[test]
    fn code_is_split_at_definitions_with_their_comments() {
        let cases = [
            (
                "a.rs",
                "use x; // @\n\n/// Doc.\n#[inline]\nfn one() { \"@\"; }\nimpl T {\n    fn two() { fn inner() {} }\n}\n",
                ["3 a > one", "6 a > T, T > two"],
            ),
            (
                "a.py",
                "x = '@'\n\n# Doc.\ndef one():\n    '@'\nclass T:\n    def two(self): pass\n",
                ["3 a > one", "6 a > T, T > two"],
            ),
            (
                "a.js",
                "import '@';\n\n// Doc.\nexport const one = () => {\n '@' };\nclass T {\n  two() {}\n}\n",
                ["3 a > one", "6 a > T, T > two"],
            ),
            (
                "a.ts",
                "import '@';\n\n// Doc.\nexport function one(): void {\n '@' }\ninterface T {}\ntype Two = 1;\n",
                ["3 a > one", "6 a > T, Two"],
            ),
            (
                "a.go",
                "package a // @\n\n// Doc.\nfunc one() {\n _ = \"@\" }\ntype T struct{}\nfunc (T) two() {}\n",
                ["3 a > one", "6 a > T, two"],
            ),
        ];
        for (name, text, expected) in cases {
            assert_eq!(outline(name, text)[1..], expected, "{name}");
        }
    }

    #[test]
    fn no_text_is_lost_and_each_passage_is_short_and_at_its_line() {
        let mut random = fastrand::Rng::with_seed(7);
        let parts = [
            "\n",
            "\n\n",
            "# H\n",
            "---\n",
            "word ",
            "```\n",
            "fn f() {}",
            "\u{c}\n",
            &"长".repeat(400),
            &"long ".repeat(200),
        ]
        .map(String::from);
        for name in ["a.md", "a.rs", "a.pdf", "a.txt"].repeat(50) {
            let text: String = (0..random.usize(..60)).map(|_| &*parts[random.usize(..parts.len())]).collect();
            let passages = passages(name, &text);
            let dense = |text: &str| text.split_whitespace().collect::<String>();
            assert_eq!(passages.iter().map(|passage| dense(&passage.text)).collect::<String>(), dense(&text));
            for Entry { line, text: part, .. } in passages {
                assert!(
                    part.len() <= MOST_BYTES
                        && text.lines().nth(line as usize - 1).unwrap().contains(part.lines().next().unwrap())
                );
            }
        }
    }
}
