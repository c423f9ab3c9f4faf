//! When a schedule fires: the arithmetic of days, zones and clock changes.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::crontab::Crontab;
use crate::units::Span;

/// The 29th of February on a given weekday comes round within this many days.
const LONGEST_GAP: usize = 41 * 366;
const FORMS: &str = "there is no such time; write one like 09:00, 2027-03-01 09:00, `every 10m`, or a crontab line";

pub struct Calendar {
    rule: Rule,
    pub zone: TimeZone,
    /// Whether only its first slot fires.
    pub once: bool,
}

enum Rule {
    At(Timestamp),
    /// At the multiples of so many seconds since 1970, so that a restart moves nothing.
    Every(i64),
    Lines(Crontab),
    /// At this time, on the days of this line.
    Days(Time, Crontab),
    Monthly(Time, i8),
}

impl Calendar {
    /// Takes its words in lower case.
    pub fn new(schedule: &str, repeat: Option<&str>, on: Option<&str>, zone: TimeZone) -> Result<Self, String> {
        let rule = match time_of_day(schedule) {
            Some(time) => by_day(time, repeat.unwrap_or("daily"), on)?,
            None => {
                let rule = by_itself(schedule, &zone)?;
                let fits = |repeat| repeat == "once" || (repeat == "daily" && !matches!(rule, Rule::At(_)));
                if let Some(word) = repeat.filter(|repeat| !fits(*repeat)).or(on) {
                    return Err(format!("`{word}` goes only with a time of day"));
                }
                rule
            }
        };
        let calendar = Self { once: repeat == Some("once") || matches!(rule, Rule::At(_)), rule, zone };
        calendar.after(Timestamp::UNIX_EPOCH).map(|_| calendar).ok_or("it can never fire".into())
    }

    /// The first slot after `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match self.rule {
            Rule::At(at) => Some(at).filter(|at| *at > time),
            Rule::Every(step) => Timestamp::from_second((time.as_second().div_euclid(step) + 1) * step).ok(),
            _ => self.dates(time, 1).find_map(|date| self.slots(date).filter(|slot| *slot > time).min()),
        }
    }

    /// The last slot that is not after `time`.
    pub fn until(&self, time: Timestamp) -> Option<Timestamp> {
        match self.rule {
            Rule::At(at) => Some(at).filter(|at| *at <= time),
            Rule::Every(step) => Timestamp::from_second(time.as_second().div_euclid(step) * step).ok(),
            _ => self.dates(time, -1).find_map(|date| self.slots(date).filter(|slot| *slot <= time).max()),
        }
    }

    /// RFC 3339, in the schedule's own zone.
    pub fn show(&self, time: Timestamp) -> String {
        format!("{:.0}", time.display_with_offset(self.zone.to_offset(time)))
    }

    fn dates(&self, from: Timestamp, step: i64) -> impl Iterator<Item = Date> {
        let has_day = |date: &Date| match self.rule {
            Rule::Lines(line) | Rule::Days(_, line) => line.has_day(*date),
            Rule::Monthly(_, day) => date.day() == day.min(date.days_in_month()),
            Rule::At(_) | Rule::Every(_) => false,
        };
        let step = SignedDuration::from_hours(24 * step);
        let dates =
            std::iter::successors(Some(self.zone.to_datetime(from).date()), move |date| date.checked_add(step).ok());
        dates.take(LONGEST_GAP).filter(has_day)
    }

    fn slots(&self, date: Date) -> impl Iterator<Item = Timestamp> {
        let (times, both_passes) = match self.rule {
            Rule::Lines(line) => (line.times().collect(), line.has_every_hour()),
            Rule::Days(time, _) | Rule::Monthly(time, _) => (vec![time], false),
            Rule::At(_) | Rule::Every(_) => (Vec::new(), false),
        };
        let moments = move |time| moments(&self.zone, date.to_datetime(time)).take(1 + usize::from(both_passes));
        times.into_iter().flat_map(moments)
    }
}

/// When the clocks show a time: twice if a change repeats it, and at the change if that skips it.
fn moments(zone: &TimeZone, time: DateTime) -> impl Iterator<Item = Timestamp> + use<> {
    let found = match zone.to_ambiguous_timestamp(time).offset() {
        AmbiguousOffset::Unambiguous { offset } => [offset.to_timestamp(time).ok(), None],
        AmbiguousOffset::Fold { before, after } => [before, after].map(|offset| offset.to_timestamp(time).ok()),
        AmbiguousOffset::Gap { after, .. } => {
            let change = after.to_timestamp(time).ok().and_then(|earlier| zone.following(earlier).next());
            [change.map(|change| change.timestamp()), None]
        }
    };
    found.into_iter().flatten()
}

fn time_of_day(text: &str) -> Option<Time> {
    let parts =
        text.split(':').map(|part| part.parse().ok().filter(|_| part.len() <= 2)).collect::<Option<Vec<i8>>>()?;
    match parts[..] {
        [hour, minute] => Time::new(hour, minute, 0, 0).ok(),
        [hour, minute, second] => Time::new(hour, minute, second, 0).ok(),
        _ => None,
    }
}

fn by_day(time: Time, repeat: &str, on: Option<&str>) -> Result<Rule, String> {
    let on_weekdays = |days: &str| Ok(Rule::Days(time, Crontab::parse(&format!("0 0 * * {}", days.replace(' ', "")))?));
    match (repeat, on) {
        ("daily" | "once", None) => on_weekdays("*"),
        ("weekday", None) => on_weekdays("mon-fri"),
        ("weekly", Some(days)) => on_weekdays(days),
        ("monthly", Some(day)) => match day.parse() {
            Ok(day @ 1..=31) => Ok(Rule::Monthly(time, day)),
            _ => Err(format!("`on` is `{day}`, and must be a day from 1 to 31")),
        },
        ("weekly", None) => Err("`weekly` needs a day, such as \"on\": \"mon\"".into()),
        ("monthly", None) => Err("`monthly` needs a day, such as \"on\": 1".into()),
        ("daily" | "once" | "weekday", Some(_)) => Err(format!("`on` goes with weekly or monthly, not `{repeat}`")),
        _ => Err(format!("`repeat` is `{repeat}`, and must be daily, weekday, weekly, monthly or once")),
    }
}

fn by_itself(schedule: &str, zone: &TimeZone) -> Result<Rule, String> {
    if let Some(span) = schedule.strip_prefix("every ") {
        let Span(span) = span.parse()?;
        let whole = span.subsec_nanos() == 0 && span.as_secs() > 0;
        return whole.then_some(Rule::Every(span.as_secs() as i64)).ok_or("it must be whole seconds, 1 or more".into());
    }
    if !schedule.contains(':') && (schedule.starts_with('@') || schedule.split_whitespace().count() > 2) {
        return Crontab::parse(schedule).map(Rule::Lines);
    }
    moment(schedule, zone).filter(|_| schedule.contains(':')).map(Rule::At).ok_or(FORMS.into())
}

/// An RFC 3339 time, or a date with or without a time in `zone`.
pub fn moment(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    text.parse().ok().or_else(|| {
        let (date, time) = text.split_once([' ', 't', 'T']).unwrap_or((text, "0:00"));
        moments(zone, date.parse::<Date>().ok()?.to_datetime(time_of_day(time.trim())?)).next()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(schedule: &str, repeat: Option<&str>, on: Option<&str>, from: &str) -> Vec<String> {
        let calendar = Calendar::new(schedule, repeat, on, TimeZone::posix("EST5EDT,M3.2.0,M11.1.0").unwrap()).unwrap();
        let slots = std::iter::successors(moment(from, &calendar.zone), |time| calendar.after(*time)).skip(1).take(3);
        slots.map(|slot| calendar.show(slot)[5..].replace(":00-", " -")).collect()
    }

    #[test]
    fn a_skipped_time_fires_at_the_change_and_a_repeated_one_once() {
        let spring = ["03-13T02:30 -05:00", "03-14T03:00 -04:00", "03-15T02:30 -04:00"];
        assert_eq!(next("2:30", None, None, "2027-03-13"), spring);
        assert_eq!(next("15,45 2 * * *", None, None, "2027-03-14")[..2], ["03-14T03:00 -04:00", "03-15T02:15 -04:00"]);
        assert_eq!(next("30 1 * * *", None, None, "2027-11-07")[..2], ["11-07T01:30 -04:00", "11-08T01:30 -05:00"]);
        let hourly = ["11-07T01:00 -04:00", "11-07T01:00 -05:00", "11-07T02:00 -05:00"];
        assert_eq!(next("@hourly", None, None, "2027-11-07"), hourly);
    }

    #[test]
    fn days_are_as_people_name_them() {
        let days = |repeat, on| {
            next("8:00", Some(repeat), on, "2027-01-29 9:00")
                .iter()
                .map(|slot| slot[..5].to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(days("monthly", Some("31")), ["01-31", "02-28", "03-31"]);
        assert_eq!(days("weekday", None), ["02-01", "02-02", "02-03"]);
        assert_eq!(days("weekly", Some("saturday, mon")), ["01-30", "02-01", "02-06"]);
        assert_eq!(days("weekly", Some("sat-sun")), ["01-30", "01-31", "02-06"]);
    }

    #[test]
    fn what_cannot_be_meant_is_refused() {
        for schedule in
            ["0 0 30 2 *", "25:00", "60 * * * *", "* * * * 8", "* * * * * *", "every 0s", "2027-02-30 9:00", "9", ""]
        {
            assert!(Calendar::new(schedule, None, None, TimeZone::UTC).is_err(), "{schedule}");
        }
        assert!(Calendar::new("2027-03-01 9:00", Some("daily"), None, TimeZone::UTC).is_err());
    }

    #[test]
    fn crontab_lines_agree_with_croner() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut compared = 0;
        for _ in 0..400 {
            // crontab takes a day or weekday of `*/2` for unrestricted, and croner does not.
            let mut field = |(low, high, starred_steps): (u8, u8, bool)| {
                let (a, step) = (random.u8(low..=high), random.u8(1..6));
                let b = random.u8(a..=high);
                match random.u8(..7) {
                    0 => format!("{a}"),
                    1 => format!("{a},{b}"),
                    2 => format!("{a}-{b}"),
                    3 if a < b => format!("{a}-{b}/{step}"),
                    4 if starred_steps => format!("*/{step}"),
                    _ => "*".into(),
                }
            };
            let line =
                [(0, 59, true), (0, 23, true), (1, 31, false), (1, 12, true), (0, 7, false)].map(&mut field).join(" ");
            let from = random.i64(1_700_000_000..2_000_000_000);
            let start = chrono::DateTime::from_timestamp(from, 0).unwrap();
            let Ok(theirs) = line.parse::<croner::Cron>() else { continue };
            let expected = theirs.find_next_occurrence(&start, false).ok().map(|time| time.timestamp());
            let ours = Calendar::new(&line, None, None, TimeZone::UTC).ok();
            let found = ours.as_ref().and_then(|ours| ours.after(Timestamp::from_second(from).unwrap()));
            assert_eq!(found.map(Timestamp::as_second), expected, "{line} after {from}");
            assert_eq!(ours.zip(found).and_then(|(ours, slot)| ours.until(slot)), found, "{line}");
            compared += 1;
        }
        assert!(compared > 350);
    }
}
