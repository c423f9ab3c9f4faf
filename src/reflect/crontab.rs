//! A crontab line with crontab's meaning.
//!
//! The `cron` crate reads the fields. Its own rules differ: it counts weekdays from Sunday as 1, and
//! joins the day and the weekday with AND.

use cron::TimeUnitSpec;
use jiff::civil::{Date, Time};

const NICKNAMES: [(&str, &str); 7] = [
    ("@hourly", "0 * * * *"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("@monthly", "0 0 1 * *"),
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
];
const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];

/// Each field is a set of numbers, one bit each.
#[derive(Debug, Clone, Copy)]
pub struct Crontab {
    minutes: u64,
    hours: u64,
    days: u64,
    months: u64,
    weekdays: u64,
    /// Where neither the day nor the weekday starts with `*`, one of them is enough.
    either_day: bool,
}

fn bits(field: &impl TimeUnitSpec) -> u64 {
    field.iter().fold(0, |bits, number| bits | 1 << number)
}

fn has(bits: u64, number: i8) -> bool {
    bits >> number & 1 == 1
}

impl Crontab {
    /// Takes a line in lower case.
    pub fn parse(line: &str) -> Result<Self, String> {
        let line = NICKNAMES.iter().find(|(nickname, _)| *nickname == line).map_or(line, |(_, line)| line);
        if line.starts_with('@') {
            return Err(format!("the names are {}", NICKNAMES.map(|(nickname, _)| nickname).join(", ")));
        }
        let [minute, hour, day, month, weekday] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("a crontab line has five fields: minute, hour, day, month and weekday".into());
        };
        let fields: cron::Schedule = format!("0 {minute} {hour} {day} {month} *").parse().map_err(
            |_| "ranges must rise, and they and steps must fit minutes 0-59, hours 0-23, days 1-31 and months 1-12",
        )?;
        Ok(Self {
            minutes: bits(fields.minutes()),
            hours: bits(fields.hours()),
            days: bits(fields.days_of_month()),
            months: bits(fields.months()),
            weekdays: weekdays(weekday)?,
            either_day: !day.starts_with(['*', '?']) && !weekday.starts_with(['*', '?']),
        })
    }

    pub fn has_day(&self, date: Date) -> bool {
        let (day, weekday) = (has(self.days, date.day()), has(self.weekdays, date.weekday().to_sunday_zero_offset()));
        has(self.months, date.month()) && if self.either_day { day || weekday } else { day && weekday }
    }

    pub fn times(self) -> impl Iterator<Item = Time> {
        let minutes =
            move |hour| (0..60).filter(move |minute| has(self.minutes, *minute)).map(move |minute| (hour, minute));
        let times = (0..24).filter(move |hour| has(self.hours, *hour)).flat_map(minutes);
        times.map(|(hour, minute)| jiff::civil::time(hour, minute, 0, 0))
    }

    /// Such a line goes on through an hour that a clock change repeats.
    pub fn has_every_hour(&self) -> bool {
        self.hours.count_ones() == 24
    }
}

/// The weekdays of a field, with Sunday as 0. They are read as hours, which the crate counts from 0.
fn weekdays(field: &str) -> Result<u64, String> {
    let numbered = WEEKDAYS.iter().enumerate().fold(field.replace(['*', '?'], "0-6"), |field, (number, name)| {
        field.replace(name, &name[..3]).replace(&name[..3], &number.to_string())
    });
    let item = |item: &str| if item.starts_with("0-") { item.into() } else { item.replace("-0", "-7") };
    let numbered = numbered.split(',').map(item).collect::<Vec<_>>().join(",");
    let found = format!("0 0 {numbered} * * *").parse::<cron::Schedule>().ok().map(|fields| bits(fields.hours()));
    let found = found
        .filter(|found| *found < 1 << 8)
        .ok_or(format!("`{field}` is no weekday or rising range of them; write mon to sun, or 0 to 7"))?;
    Ok(found & 0x7f | found >> 7)
}
