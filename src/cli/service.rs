//! `eva service install`: a systemd user unit for `eva reflect`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::output::{self, say};
use super::reflect;
use crate::adapter::manifest;
use crate::error::{At, Error, Result};
use crate::home::{Env, Home};
use crate::model::catalog;
use crate::reflect::{Aim, listen};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a systemd user unit that runs `eva reflect` here, with these arguments
    Install(Box<reflect::Arguments>),
}

pub fn run(home: &Home, Command::Install(arguments): Command) -> Result<u8> {
    let options = reflect::options(&arguments.paths, &arguments.flags, Aim::Watch)?;
    // A variable that is not set is named below.
    let lacks = |error: &Error| error.to_string().contains("is not set");
    crate::reflect::survey::check(home, &options)
        .or_else(|error| if lacks(&error) { Ok(Vec::new()) } else { Err(error) })?
        .iter()
        .for_each(say);
    if arguments.dry_run || options.launch.background || options.launch.again {
        return Err(Error::usage("a service takes neither --dry-run, --background nor --again"));
    }
    let program = std::env::current_exe().at("eva")?.to_string_lossy().into_owned();
    let given = std::env::args().skip(3).filter(|word| word != "--stay");
    let words =
        ["reflect".into(), "--stay".into()].into_iter().chain(given).map(|word| quoted(&word).replace('$', "$$"));
    let command = [quoted(&program)].into_iter().chain(words).collect::<Vec<_>>().join(" ");
    let variables = [("EVA_HOME", home.path.to_str()), ("PATH", home.env.get("PATH")), ("TZ", home.env.get("TZ"))];
    let variables = variables
        .iter()
        .filter_map(|(name, value)| Some(format!("Environment={}\n", quoted(&format!("{name}={}", (*value)?)))));
    let here = options.launch.cwd.to_string_lossy().replace('%', "%%");
    if here.contains(char::is_control) || here.ends_with(['\\', ' ']) {
        return Err("systemd cannot take the name of this folder").input_at(&options.launch.cwd);
    }
    // eva stops its own tasks, so that they go on at its next start.
    let unit = format!(
        "[Unit]\nDescription=eva: triggers and schedules\nStartLimitIntervalSec=0\n\n[Service]\nExecStart={command}\n\
        WorkingDirectory={here}\n{}Restart=always\nRestartSec=10\nKillMode=mixed\nOOMPolicy=continue\n\n[Install]\nWantedBy=default.target\n",
        variables.collect::<String>()
    );
    let folder = home.env.get("XDG_CONFIG_HOME").map_or(home.user.join(".config"), PathBuf::from).join("systemd/user");
    let file = folder.join("eva.service");
    if std::fs::read_to_string(&file).is_ok_and(|had| had != unit) {
        let kept = file.with_added_extension("previous");
        std::fs::copy(&file, &kept).at(&file)?;
        say(format_args!("this replaces another unit, whose triggers then stop; it is kept as {}", kept.display()));
    }
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&file, unit)).at(&file)?;
    output::print([file.display()])?;

    let stored = Env::stored(&home.path.join("env"))?;
    let lacking: Vec<_> =
        needed(home, &arguments, options.paths).into_iter().filter(|name| stored.get(name).is_none()).collect();
    if !lacking.is_empty() {
        let cure = format!("Add each to {} as a line NAME=value", home.path.join("env").display());
        say(format_args!(
            "the service has none of this shell's variables, and would lack: {}\n{cure}.",
            lacking.join(", ")
        ));
    }
    say(
        "to start it now and at each boot:\n  systemctl --user daemon-reload && systemctl --user enable --now eva && loginctl enable-linger",
    );
    Ok(0)
}

/// The variables that the config, the model, the adapters, the policies and the schedules rely on.
fn needed(home: &Home, arguments: &reflect::Arguments, mut paths: Vec<PathBuf>) -> BTreeSet<String> {
    let launch = arguments.flags.launch(None, None).unwrap_or_default();
    if paths.is_empty() {
        paths = home.trigger_folders().into();
    }
    let mut names = BTreeSet::new();
    let texts: Vec<_> =
        crate::reflect::survey::list(&paths).iter().filter_map(|file| crate::text::read_optional(file).ok()?).collect();
    let schedules: Vec<serde_json::Value> =
        texts.iter().filter_map(|text| crate::text::parse_json(text).ok()).collect();
    let of_schedules = |key: &'static str| schedules.iter().filter_map(move |schedule| schedule[key].as_str());
    names.extend(of_schedules("notify").chain(home.config.notify.as_deref()).flat_map(Env::named_in).map(String::from));
    names.extend(manifest::all(home).flat_map(|manifest| manifest.secret_names()));
    names.extend(arguments.listen.as_ref().map(|_| listen::TOKEN_VARIABLE.into()));
    let chosen = catalog::choose(home, launch.model.as_deref(), None).ok();
    if launch.model.is_none() && (home.env.get("EVA_MODEL").is_some() || chosen.is_none()) {
        names.insert("EVA_MODEL".into());
    }
    let models = chosen
        .iter()
        .chain(&home.config.fallback)
        .chain(&home.config.embedding_model)
        .map(String::as_str)
        .chain(of_schedules("model"));
    names.extend(models.flat_map(|id| catalog::variables(home, id)));
    let of_home = crate::folder::entries(&home.path.join("policies")).map(|file| file.to_string_lossy().into_owned());
    for name in of_home.chain(launch.policy) {
        let passed = crate::gate::Policy::load(&name, &launch.cwd, &launch.cwd, home, &|_| true)
            .map(|policy| crate::gate::Chain(vec![policy]));
        names.extend(
            home.env
                .iter()
                .filter(|(name, _)| passed.as_ref().is_ok_and(|chain| chain.passes(name)))
                .map(|(name, _)| name.into()),
        );
    }
    names
}

/// One word of a unit file, in which `%` starts a specifier.
fn quoted(word: &str) -> String {
    format!(
        "\"{}\"",
        word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('\r', "\\r").replace('%', "%%")
    )
}
