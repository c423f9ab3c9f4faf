//! Turns a chain of policies and a task's place into the plan that the file tools and the sandbox enforce.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Chain;
use crate::folder::{Resolved, Resolver, resolve};
use crate::home::Home;
use crate::home::generation::SKILLS;
use crate::home::stage::Stage;
use crate::sandbox::git::{Named, Repository};
use crate::sandbox::project::Surroundings;
use crate::sandbox::{Access, Level, Plan, View, cargo, system};

/// Each is a mount.
const MOST_NEIGHBOURS: usize = 256;
const DEFAULT_PROCESSES: u64 = 2048;
const DEFAULT_MEMORY: u64 = 8 << 30;

/// Where a task works, and what there it must leave alone.
#[derive(Default, Clone)]
pub struct Place {
    /// The workspace of the tree's root, and the folder in it where this task works.
    pub workspace: PathBuf,
    pub cwd: PathBuf,
    /// No running ancestor will look after the workspace when this task ends.
    pub on_its_own: bool,
    /// The task's directory and its ancestors', which it may read.
    pub task_dirs: Vec<PathBuf>,
    pub protected: Vec<PathBuf>,
    /// The files in those directories through which their callers speak.
    pub reserved: Vec<PathBuf>,
    /// The variables that hold the providers' keys, which no policy can pass to a command.
    pub keys: Vec<String>,
    pub generation: Option<String>,
    pub adapter: Option<Apart>,
}

/// An adapter starts in an empty folder, and sees nothing of the task unless its manifest says so.
#[derive(Clone)]
pub struct Apart {
    pub name: String,
    pub own: Vec<PathBuf>,
    pub variables: BTreeMap<String, String>,
    /// Whether the task cannot write its workspace, so that its adapters cannot either.
    pub read_only: bool,
}

pub fn level(chain: &Chain) -> Level {
    let levels = || chain.rules().map(|rules| rules.sandbox.level);
    // A link that names no level takes its launcher's, but cannot be enforced with no sandbox at all.
    let weakest = if levels().all(|level| level.is_some()) { Level::Off } else { Level::Landlock };
    levels().flatten().max().unwrap_or(Level::Auto).max(weakest)
}

fn environment(chain: &Chain, place: &Place, view: &View, scratch: &Path, home: &Home) -> BTreeMap<String, String> {
    let mut env =
        system::environment(home, scratch, |name| chain.passes(name) && !place.keys.iter().any(|key| key == name));
    if level(chain) != Level::Off {
        env.extend(system::proxy_variables(chain.allows_address(std::net::Ipv4Addr::LOCALHOST.into(), 0)));
        let real = system::cargo_home(home);
        if !chain.listed_hosts().is_empty() && view.access(&resolve(&real.join("registry")).path) != Access::Write {
            let with_crates =
                place.adapter.is_none() && place.cwd.ancestors().any(|folder| folder.join("Cargo.toml").exists());
            env.insert("CARGO_HOME".into(), cargo::private_home(&real, scratch, with_crates).to_string_lossy().into());
        }
    }
    if let Some(Apart { variables, .. }) = &place.adapter {
        env.remove(system::DESK_VARIABLE);
        env.extend(
            (view.access(&place.cwd) > Access::None)
                .then(|| ("EVA_WORKSPACE".into(), place.cwd.to_string_lossy().into())),
        );
        env.extend(
            variables
                .iter()
                .map(|(name, value)| (name.clone(), value.replace("${TMPDIR}", &scratch.to_string_lossy()))),
        );
    }
    env
}

pub fn plan(chain: &Chain, place: &Place, scratch: &Path, home: &Home) -> Plan {
    let repository = Repository::around(&place.workspace, &home.user);
    let global = Named::global(home);
    let mut view = granted(chain, place, repository.as_ref(), &global, home);
    close_evas_own(&mut view, chain, place, home);
    if place.adapter.as_ref().is_some_and(|adapter| adapter.read_only) {
        [&place.workspace]
            .into_iter()
            .chain(repository.iter().map(|repository| &repository.common))
            .for_each(|path| view.cap(path, Access::Read));
    }
    let is_in_reach = |dir: &PathBuf| {
        view.is_exposed(dir)
            && view.access(dir) == Access::Write
            && !place.cwd.starts_with(dir)
            && !place.task_dirs.iter().any(|own| own.starts_with(dir))
    };
    let is_a_tasks = |dir: &PathBuf| dir.join("status.json").exists() && resolve(dir).links.is_empty();
    let neighbours: Vec<_> =
        home.neighbours().into_iter().filter(is_in_reach).filter(is_a_tasks).take(MOST_NEIGHBOURS).collect();
    neighbours.iter().for_each(|dir| view.cap(dir, Access::Read));
    view.set(scratch, Access::Write);

    let sources = chain.0.iter().flat_map(|policy| policy.sources.clone());
    let of_git = repository
        .iter()
        .flat_map(|repository| repository.protected(&global, &home.user))
        .chain(global.configs.clone());
    let mut protected = Vec::new();
    for Resolved { path, links } in
        place.protected.iter().cloned().chain(sources).chain(of_git).map(|path| resolve(&path))
    {
        protected.extend(links.into_iter().map(|(link, _)| link));
        view.cap(&path, Access::Read);
        protected.push(path);
    }
    protected.retain(|path| view.is_exposed(path) && view.access(path) != Access::None);
    protected.sort();
    protected.dedup();

    let sandboxes = || chain.rules().map(|rules| &rules.sandbox);
    let empty = place.adapter.as_ref().map(|_| scratch.join("work")).inspect(|empty| drop(std::fs::create_dir(empty)));
    Plan {
        level: level(chain),
        workspace: empty.unwrap_or(place.cwd.clone()),
        scratch: scratch.into(),
        env: environment(chain, place, &view, scratch, home),
        ports: if chain.judge_name("network") <= super::Verdict::Ask && home.stage.is_none() {
            chain.loopback_ports()
        } else {
            Vec::new()
        },
        reserved: place.reserved.iter().filter(|path| view.is_exposed(path)).cloned().collect(),
        protected,
        view,
        sweep: place.on_its_own,
        foreign: rustix::process::geteuid().is_root() && place.workspace.metadata().is_ok_and(|found| found.uid() != 0),
        processes: narrowest(sandboxes().map(|sandbox| sandbox.processes), DEFAULT_PROCESSES),
        memory: narrowest(sandboxes().map(|sandbox| sandbox.memory.map(|size| size.0)), DEFAULT_MEMORY),
        landlock_abi: home.env.get("EVA_TEST_LANDLOCK_ABI").and_then(|version| version.parse().ok()),
    }
}

/// What a task in this workspace could read and write, for whoever acts in its name before it exists.
pub fn view_from(chain: &Chain, workspace: &Path, home: &Home) -> View {
    let place = Place { workspace: workspace.into(), ..Place::default() };
    let repository = Repository::around(workspace, &home.user);
    let mut view = granted(chain, &place, repository.as_ref(), &Named::global(home), home);
    close_evas_own(&mut view, chain, &place, home);
    view
}

/// The launcher's limit or the default, which later links can only lower.
fn narrowest(mut limits: impl Iterator<Item = Option<u64>>, default: u64) -> u64 {
    let first = limits.next().flatten().unwrap_or(default);
    limits.flatten().fold(first, u64::min)
}

/// What every link allows.
fn granted(chain: &Chain, place: &Place, repository: Option<&Repository>, global: &Named, home: &Home) -> View {
    let around = Surroundings::of(&place.workspace, &home.user);
    let checkout = repository.iter().flat_map(|repository| [repository.top.clone(), repository.common.clone()]);
    let project: Vec<_> = checkout.chain(around.roots).chain([place.workspace.clone()]).collect();
    let writable = chain.rules().flat_map(|rules| &rules.files.write).map(|path| resolve(path).path);
    let plantable: Vec<_> = writable.chain(project.clone()).collect();
    let resolver = Resolver::default();
    // An earlier task, or a commit, could have planted a link to make this one's grant lead anywhere.
    let grant = |view: &mut View, path: &Path, access| {
        let Resolved { path, links } = resolver.resolve(path);
        let planted = links.iter().any(|(link, _)| plantable.iter().any(|root| link.starts_with(root)));
        if !planted || (access == Access::Read && path.starts_with(&place.workspace)) {
            view.grant(&path, access);
            view.links.extend(links);
        }
    };
    let mut common = View::default();
    for path in system::readable(home, global)
        .iter()
        .filter(|path| path.exists() && !home.user.starts_with(resolver.resolve(path).path))
    {
        grant(&mut common, path, Access::Read);
    }
    system::private().iter().for_each(|path| common.cap(path, Access::None));
    // Under /opt or /usr, the user's home would otherwise count as part of the system.
    if common.inherited(&home.user) > Access::None {
        common.set(&home.user, Access::None);
    }
    if place.adapter.is_none() {
        project.iter().for_each(|path| common.grant(path, Access::Read));
        around.files.iter().for_each(|path| grant(&mut common, path, Access::Read));
    }
    // A skill in the home may be a link to where its owner keeps it.
    for skill in of_home(chain, place, home)
        .iter()
        .flat_map(|path| links_in(path))
        .filter(|link| !home.user.starts_with(resolve(link).path))
    {
        grant(&mut common, &skill, Access::Read);
    }
    common.links.extend(home.env.get("HOME").into_iter().flat_map(|given| resolve(given.as_ref()).links));
    let link = |rules: &super::policy::Rules| {
        let mut view = common.clone();
        rules.files.read.iter().for_each(|path| grant(&mut view, path, Access::Read));
        rules.files.write.iter().for_each(|path| grant(&mut view, path, Access::Write));
        if view.access(&place.workspace) == Access::Write {
            repository.inspect(|repository| view.grant(&repository.common, Access::Write));
            around.built.iter().for_each(|path| grant(&mut view, path, Access::Write));
        }
        view
    };
    let mut view = chain.rules().map(link).reduce(View::intersection).unwrap_or_default();
    if !chain.writes_anywhere() {
        view.cap("/".as_ref(), Access::Read);
    }
    match &home.stage {
        Some(stage) => view.intersection(around_stage(stage)),
        None => view,
    }
}

/// Outside its root, a scenario reads only what any task of the real home could, whatever its own files say.
fn around_stage(stage: &Stage) -> View {
    let [path, user] = stage.real.clone();
    let real = Home::bare(path, user);
    let mut view = view_from(&Chain(vec![Default::default()]), &stage.root, &real);
    view.grant(&stage.root, Access::Write);
    view
}

/// What may be read in the home: a task's skills, or an adapter's own files.
fn of_home(chain: &Chain, place: &Place, home: &Home) -> Vec<PathBuf> {
    match &place.adapter {
        Some(adapter) => adapter.own.clone(),
        None => Vec::from_iter(
            (chain.judge("use") <= super::Verdict::Ask).then(|| home.part(place.generation.as_deref(), SKILLS)),
        ),
    }
}

/// The links among a folder and its entries.
fn links_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())).map(|entry| entry.path());
    links.chain(folder.is_symlink().then(|| folder.into()))
}

/// Hides the home and makes task directories read-only, sparing a workspace that lies inside them.
fn close_evas_own(view: &mut View, chain: &Chain, place: &Place, home: &Home) {
    let inside = view.boundaries().map(|(path, _)| path).filter(|path| path.starts_with(&place.workspace));
    let workspace: Vec<_> =
        inside.chain([&*place.workspace]).map(|path| (path.to_owned(), view.access(path))).collect();
    let read_only = |view: &mut View, dir: &PathBuf| {
        view.cap(dir, Access::Read);
        if place.adapter.is_none() {
            view.set(dir, Access::Read);
        }
    };
    let (around, others): (Vec<_>, Vec<_>) = place.task_dirs.iter().partition(|dir| place.workspace.starts_with(dir));
    let homes = || [&home.path].into_iter().chain(home.outpost.iter().flat_map(|outpost| &outpost.closed));
    homes().for_each(|home| view.cap(home, Access::None));
    of_home(chain, place, home)
        .iter()
        .filter(|path| path.exists() && !path.is_symlink())
        .for_each(|path| view.set(path, Access::Read));
    around.into_iter().for_each(|dir| read_only(view, dir));
    workspace
        .iter()
        .filter(|(path, _)| homes().all(|home| !path.starts_with(home) || place.workspace.starts_with(home)))
        .for_each(|(path, access)| view.set(path, *access));
    others.into_iter().for_each(|dir| read_only(view, dir));
    // Through a file tool, /proc would show eva's own memory and keys. Commands get a /proc from the sandbox.
    view.cap("/proc".as_ref(), Access::None);
}
