//! What the processes of one tree share: their spend, their count, their pace and their slots.
//!
//! The root has an account, and so has each parent whose own limits are lower. An account is a small
//! file in the home, and the lock on the root's guards them all.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Allowance, Budget, Dollars, Exceeded, Usage};
use crate::error::{At, Result};
use crate::home::Home;
use crate::home::config::Price;

/// Every version of an account has this length, so one write replaces it.
const ACCOUNT_BYTES: usize = 1024;
/// Rather than get less room for its reply, a request waits for others to end.
const SMALLEST_SHARE: u64 = 2048;
/// After this long with no new request, what is still held is a dead process's.
const LONGEST_HOLD_MS: f64 = 600_000.0;
/// The gap between a tree's requests after its first 429, and how it changes with each further one and each success.
const FIRST_GAP_MS: f64 = 20.0;
const SLOWING: f64 = 1.5;
const RECOVERY: f64 = 0.99;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Account {
    limits: Budget,
    tokens: u64,
    usd: f64,
    /// The room that requests under way hold for their replies, and when the last of them began.
    held_tokens: u64,
    held_usd: f64,
    held_ms: f64,
    children: u64,
    /// The requests that have been answered.
    answered: u64,
    gap_ms: f64,
    /// When the next request may go, and when the tree last slowed down, in milliseconds since 1970.
    next_ms: f64,
    slowed_ms: f64,
}

/// The accounts that a task draws on, the root's first. A task with no family has none.
pub struct Ledger {
    folder: PathBuf,
    pub accounts: Vec<String>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Amount {
    pub usage: Usage,
    pub tasks: u64,
}

impl Amount {
    pub fn of(share: Budget, times: usize) -> Self {
        let [input_tokens, tasks] = [share.tokens, share.children].map(|each| each.unwrap_or(0) * times as u64);
        Self {
            usage: Usage { input_tokens, usd: share.usd.map_or(0.0, |each| each.0 * times as f64), ..Usage::default() },
            tasks,
        }
    }
}

pub(super) struct Reservation {
    pub allowance: Option<Allowance>,
    pub held: Usage,
}

fn now_ms() -> f64 {
    crate::units::seconds() * 1000.0
}

impl Ledger {
    pub fn new(home: &Home, accounts: Vec<String>) -> Self {
        Self { folder: home.path.join("ledgers"), accounts }
    }

    /// Adds a task's own account, or brings it up to date. `spent` is the least that it has used.
    pub fn open_account(&mut self, home: &Home, id: &str, limits: Budget, spent: Usage) -> Result<()> {
        home.folder("ledgers")?;
        self.accounts.push(id.into());
        self.update(|accounts| {
            if let Some(own) = accounts.last_mut() {
                (own.limits, own.tokens, own.usd) = (limits, own.tokens.max(spent.tokens()), own.usd.max(spent.usd));
                (own.held_tokens, own.held_usd) = (0, 0.0);
            }
        })
    }

    fn update<T>(&self, change: impl FnOnce(&mut [Account]) -> T) -> Result<T> {
        let open = |id| File::options().read(true).write(true).create(true).truncate(false).open(self.folder.join(id));
        let files = self.accounts.iter().map(open).collect::<Result<Vec<_>, _>>().at(&self.folder)?;
        files.first().map_or(Ok(()), fs2::FileExt::lock_exclusive).at(&self.folder)?;
        let read = |file: &File| serde_json::from_reader(std::io::BufReader::new(file)).unwrap_or_default();
        let mut accounts: Vec<Account> = files.iter().map(read).collect();
        for account in accounts.iter_mut().filter(|account| now_ms() > account.held_ms + LONGEST_HOLD_MS) {
            (account.held_tokens, account.held_usd) = (0, 0.0);
        }
        let outcome = change(&mut accounts);
        for (file, account) in files.iter().zip(accounts) {
            let text = serde_json::to_string(&account).at(&self.folder)?;
            file.write_all_at(format!("{text:ACCOUNT_BYTES$}").as_bytes(), 0).at(&self.folder)?;
        }
        Ok(outcome)
    }

    /// Books a request's input, and holds room for its reply: one of `parts` of what is free. `None` means
    /// that other requests hold the room for now. A process that dies leaves its input booked.
    pub(super) fn reserve(
        &self,
        input: Usage,
        price: Option<Price>,
        parts: u64,
    ) -> Result<Result<Option<Reservation>, Exceeded>> {
        self.update(|accounts| {
            let least = |accounts: &[Account], with_holds: bool| {
                let allowances =
                    accounts.iter().filter_map(|account| account.allow(input, price, with_holds).transpose());
                allowances
                    .collect::<Result<Vec<_>, _>>()
                    .map(|all| all.into_iter().min_by_key(|allowance| allowance.output_tokens))
            };
            let mut reservation = Reservation { allowance: least(accounts, false)?, held: Usage::default() };
            if let Some(allowance) = &mut reservation.allowance {
                let (all, free) = (
                    allowance.output_tokens,
                    least(accounts, true).ok().flatten().map_or(0, |free| free.output_tokens),
                );
                let needed = if parts > 1 { all.min(SMALLEST_SHARE) } else { all };
                if free < needed {
                    return Ok(None);
                }
                allowance.output_tokens = (free / parts).max(needed);
                allowance.is_share = allowance.output_tokens < all;
                let output_tokens = allowance.output_tokens.min(u32::MAX.into());
                reservation.held = Usage { output_tokens, ..input }.priced(price).beyond(input);
            }
            for account in accounts {
                account.book(Usage::default(), input);
                account.held_tokens += reservation.held.tokens();
                (account.held_usd, account.held_ms) = (account.held_usd + reservation.held.usd, now_ms());
            }
            Ok(Some(reservation))
        })
    }

    /// Replaces a reservation with what the request really used.
    pub(super) fn settle(&self, reserved: Usage, held: Usage, used: Usage) -> Result<()> {
        self.update(|accounts| {
            for account in accounts.iter_mut() {
                account.book(reserved, used);
                account.held_tokens = account.held_tokens.saturating_sub(held.tokens());
                account.held_usd = if account.held_tokens == 0 { 0.0 } else { (account.held_usd - held.usd).max(0.0) };
            }
            if let Some(root) = accounts.first_mut().filter(|_| used.output_tokens > 0) {
                root.answered += 1;
                root.gap_ms = Some(root.gap_ms * RECOVERY).filter(|gap| *gap >= 1.0).unwrap_or(0.0);
            }
        })
    }

    /// Takes the tree's next turn to send a request, and says how far off it is.
    pub fn take_turn(&self) -> Result<Duration> {
        self.update(|accounts| {
            let (Some(root), now) = (accounts.first_mut(), now_ms()) else { return Duration::ZERO };
            let turn = root.next_ms.max(now);
            root.next_ms = turn + root.gap_ms;
            Duration::from_secs_f64((turn - now) / 1000.0)
        })
    }

    /// Slows the whole tree after a 429. Gives the count of its answered requests, which shows whether it gets on.
    pub fn slow_down(&self, wait: Duration) -> Result<u64> {
        self.update(|accounts| {
            let (Some(root), now) = (accounts.first_mut(), now_ms()) else { return 0 };
            // The requests that were under way together count as one refusal.
            if now > root.slowed_ms + 1000.0 {
                (root.gap_ms, root.slowed_ms) = ((root.gap_ms * SLOWING).clamp(FIRST_GAP_MS, 30_000.0), now);
            }
            root.next_ms = root.next_ms.max(now + wait.as_secs_f64() * 1000.0);
            root.answered
        })
    }

    /// Whether the tree has room for this many more tasks, or else the limit. They are counted only if `count`.
    pub fn admit_children(&self, more: u64, count: bool) -> Result<Result<(), u64>> {
        self.update(|accounts| {
            let passed = accounts
                .iter()
                .find_map(|account| account.limits.children.filter(|most| account.children + more > *most));
            accounts.iter_mut().filter(|_| count && passed.is_none()).for_each(|account| account.children += more);
            passed.map_or(Ok(()), Err)
        })
    }

    /// What each of `parts` would get of the tokens, dollars and tasks that are left.
    pub fn share(&self, parts: u64) -> Result<Budget> {
        let share = |account: &Account| Budget {
            tokens: account.limits.tokens.map(|most| most.saturating_sub(account.tokens + account.held_tokens) / parts),
            usd: account
                .limits
                .usd
                .map(|most| Dollars((most.0 - account.usd - account.held_usd).max(0.0) / parts as f64)),
            children: account.limits.children.map(|most| most.saturating_sub(account.children) / parts),
            ..Budget::default()
        };
        self.update(|accounts| accounts.iter().map(share).fold(Budget::default(), Budget::min))
    }

    /// Books what is spent, or may be, where this ledger cannot see it, in place of what was booked for that before.
    pub fn rebook(&self, taken_back: Amount, added: Amount) -> Result<()> {
        self.update(|accounts| {
            for account in accounts {
                account.book(taken_back.usage, added.usage);
                account.children = (account.children + added.tasks).saturating_sub(taken_back.tasks);
            }
        })
    }

    /// One of a pool's `slots` places to work, if any is free. It is held until the file is dropped or the process dies.
    pub fn try_slot(&self, pool: &str, slots: u64) -> Result<Option<File>> {
        let first = fastrand::u64(..slots);
        for slot in (0..slots).map(|step| (first + step) % slots) {
            let path = self.folder.join(format!("{pool}.{slot}"));
            let file = File::options().append(true).create(true).open(&path).at(&path)?;
            if fs2::FileExt::try_lock_exclusive(&file).is_ok() {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }
}

impl Account {
    fn allow(&self, input: Usage, price: Option<Price>, with_holds: bool) -> Result<Option<Allowance>, Exceeded> {
        let (tokens, usd) = if with_holds { (self.held_tokens, self.held_usd) } else { (0, 0.0) };
        let spent = Usage { input_tokens: self.tokens.saturating_add(tokens), usd: self.usd + usd, ..Usage::default() };
        Budget { steps: None, ..self.limits }.allow(0, spent, input, price)
    }

    fn book(&mut self, taken_back: Usage, added: Usage) {
        self.tokens = self.tokens.saturating_add(added.tokens()).saturating_sub(taken_back.tokens());
        self.usd += added.usd - taken_back.usd;
    }
}
