//! `eva __job`: one job on its node. It runs its children in a home of their own, for as long as the parent's lease lasts.

use std::cell::RefCell;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::order::{self, Item, Lease, Order, Spool, Ticket};
use crate::error::{At, Error, Result};
use crate::gate::{Ledger, Usage};
use crate::home::Home;
use crate::home::outpost::Outpost;
use crate::journal::relay::{Next, Relay};
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::jobs::JobId;
use crate::task::launch::{self, Process};
use crate::task::mail;
use crate::task::mirror::Dispatch;
use crate::task::settings::Launch;

const POLL: Duration = Duration::from_millis(500);

fn sealed<T: serde::de::DeserializeOwned>(relay: &Relay, name: &str) -> Result<T> {
    match relay.get(name)? {
        Next::Entry(value) => Ok(value),
        _ => Err("is missing").at(relay.folder.join(name)),
    }
}

fn lease(spool: &Spool) -> Result<Lease> {
    let lease =
        Some(sealed::<Lease>(&spool.at(""), order::LEASE)?).filter(|lease| lease.until > crate::units::seconds());
    lease
        .ok_or_else(|| Error::fault("the parent's lease has run out: it has ended, or the two machines' clocks differ"))
}

/// `script` is where Slurm has put the job's script, beside those of other jobs.
pub async fn main(script: PathBuf) -> Result<u8> {
    let Ticket { version, spool, batch, kit, key, origin, scratch, private, pinned } =
        serde_json::from_reader(std::io::stdin().lock()).at("the job's script")?;
    if version != order::version() {
        return Err(Error::usage(format!("this node's eva is {}, and the parent's is {version}", order::version())));
    }
    let index = std::env::var("SLURM_ARRAY_TASK_ID").unwrap_or_default().parse().at("SLURM_ARRAY_TASK_ID")?;
    let (spool, mut terminate) =
        (Spool { path: spool, key: key.clone() }, signal(SignalKind::terminate()).at("SIGTERM")?);
    let (kit, relay) = (sealed::<String>(&spool.at(""), &kit)?, spool.job(&JobId { batch, index }));
    let (mut order, first) = (sealed::<Order>(&relay, order::ORDER)?, lease(&spool)?);
    let workspace = &order.parent.lineage.workspace;
    workspace.read_dir().map_err(|error| format!("this node cannot see the workspace: {error}")).at(workspace)?;

    let homes = folder_of_homes(&scratch.unwrap_or_else(std::env::temp_dir))?;
    let folder = crate::folder::private(&homes, "job-")?;
    let scripts = script
        .ancestors()
        .nth(2)
        .filter(|_| script.ends_with("slurm_script"))
        .map(|folder| crate::folder::resolve(folder).path);
    [kit, private].iter().try_for_each(|packed| order::unpack(packed, folder.path()))?;
    Outpost { closed: [origin, homes].into_iter().chain(scripts).collect(), relay: relay.folder.clone(), key, pinned }
        .write(folder.path())?;
    let home = Home::at(folder.path(), &std::env::home_dir().unwrap_or("/".into()))?;
    if let Some(name) = &order.parent.lineage.generation {
        std::os::unix::fs::symlink("..", home.folder("generations")?.join(name)).at(name)?;
    }
    let node = std::env::var("SLURMD_NODENAME").unwrap_or("its node".into());
    if !relay.claim(&Dispatch::Claimed { node })? || crate::folder::open_file(&relay.folder.join(order::ORDER)).is_err()
    {
        // What the earlier run has done is for the parent to sort out.
        return relay.fence().and(Err(Error::fault("this job has run before, or has been called off")));
    }

    let (steering, heard) = watch::channel(Some(first));
    let (items, agents, relay) =
        (std::mem::take(&mut order.items), order.parent.inherited.max_agents, RefCell::new(relay));
    let see_through = async |item: Item| {
        let dir = item.launch.dir.clone();
        let outcome = run(&home, &order, item, heard.clone()).await;
        outcome.transpose().map_or(Ok(()), |outcome| relay.borrow_mut().append(&Dispatch::Ended { dir, outcome }))
    };
    let mut work =
        std::pin::pin!(stream::iter(items).map(&see_through).buffer_unordered(agents as usize).collect::<Vec<_>>());
    let mut reason = None;
    loop {
        let news = tokio::select! {
            outcomes = &mut work => break outcomes.into_iter().collect::<Result<()>>()?,
            _ = terminate.recv() => Err(Error::fault("it got SIGTERM")),
            () = tokio::time::sleep(POLL) => match relay.borrow_mut().is_open() {
                Ok(true) => lease(&spool),
                _ => Err(Error::fault("it has been called off, or cannot see its folder any more")),
            },
        };
        reason = reason.or(news.as_ref().err().cloned());
        steering.send_replace(news.ok().filter(|_| reason.is_none()));
    }
    let mut relay = relay.borrow_mut();
    match reason {
        Some(reason) => relay.fence().and(Err(reason)),
        None => relay.append(&Dispatch::Finished).map(|()| 0),
    }
}

/// Gives the child's id, or nothing if the job ends before its turn.
async fn run(
    home: &Home,
    order: &Order,
    item: Item,
    mut heard: watch::Receiver<Option<Lease>>,
) -> Result<Option<String>> {
    let Some(Lease { mut told, .. }) = heard.borrow_and_update().clone() else { return Ok(None) };
    for (id, text) in item.journals {
        std::fs::write(home.task_journal(&id), text).at(id)?;
    }
    item.letters.iter().try_for_each(|(id, name, text)| mail::post(home, id, name, text).map(drop))?;
    for (id, approved) in item.verdicts {
        Entry { task: Some(id.clone()), ..Entry::new(HomeEvent::Decided { id, approved }) }.publish(home)?;
    }
    // Here the tree's own accounts have no limits, and only pace the job's requests.
    let (mut parent, mut ledger) = (order.parent.clone(), Ledger::new(home, order.parent.inherited.accounts.clone()));
    ledger.open_account(home, &account_of(&item.launch.dir), order.share, Usage::default())?;
    parent.inherited.accounts = ledger.accounts;
    let mut process = Process::spawn_in(Some(&home.path))?;
    let launch = Launch { parent: Some(parent.into()), ..item.launch };
    let accepted = process.begin(&launch::Order { launch, ..Default::default() }).await?;
    loop {
        tokio::select! {
            _ = process.report() => return process.child.wait().await.at("eva").map(|_| Some(accepted.status.id)),
            Ok(()) = heard.changed() => {
                let Some(lease) = heard.borrow_and_update().clone() else { process.input.close(); continue };
                for (_, text) in lease.told.iter().filter(|message| !told.contains(message)) {
                    process.input.send(text).await;
                }
                told = lease.told;
            }
        }
    }
}

/// All of a user's jobs on a node have their homes in one folder, which can then be closed to all their agents.
fn folder_of_homes(scratch: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = crate::folder::absolute(scratch).at(scratch)?.join(format!("eva-jobs-{user}"));
    let found = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .and_then(|()| folder.symlink_metadata())
        .at(&folder)?;
    (found.is_dir() && found.uid() == user).then(|| folder.clone()).ok_or("belongs to somebody else").at(&folder)
}

fn account_of(dir: &Path) -> String {
    format!("share-{}", crate::store::Digest::of(dir.as_os_str().as_encoded_bytes()).short())
}
