//! What the tasks of all a home's triggers have spent today.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};
use crate::gate::Usage;
use crate::home::Home;

#[derive(Default, Serialize, Deserialize)]
struct Day {
    date: String,
    usage: Usage,
    noticed: bool,
}

pub struct Capped {
    pub reason: String,
    /// Whether nobody has been told today.
    pub is_news: bool,
}

/// Adds to the spend of the local day of `now`, and says if that has reached a cap.
pub fn add(home: &Home, more: Usage, now: f64) -> Result<Option<Capped>> {
    let path = home.path.join("ledgers/today");
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path).at(&path)?;
    fs2::FileExt::lock_exclusive(&file).at(&path)?;
    let now = jiff::Timestamp::from_second(now as i64).unwrap_or_default();
    let date = jiff::tz::TimeZone::system().to_datetime(now).date().to_string();
    let stored = serde_json::from_reader::<_, Day>(std::io::BufReader::new(&file)).ok().filter(|day| day.date == date);
    let mut day = stored.unwrap_or(Day { date, ..Day::default() });
    day.usage += more;
    let (usd, tokens) = (home.config.daily_usd, home.config.daily_tokens);
    let cap = (day.usage.usd >= usd && day.usage.usd > 0.0).then(|| format!("daily_usd = {usd}"));
    let cap = cap.or((day.usage.tokens() >= tokens).then(|| format!("daily_tokens = {tokens}")));
    let is_news = !std::mem::replace(&mut day.noticed, cap.is_some());
    file.write_all_at(format!("{:400}", serde_json::json!(day).to_string()).as_bytes(), 0).at(&path)?;
    Ok(cap.map(|cap| Capped {
        reason: format!("the triggers' tasks have reached `{cap}` in config.toml, so their work waits until tomorrow"),
        is_news,
    }))
}
