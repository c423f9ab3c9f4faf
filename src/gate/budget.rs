//! Limits on steps, time, tokens and money.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::home::config::Price;
use crate::units::Span;

/// No provider takes a request for fewer output tokens.
const SMALLEST_REPLY: u64 = 16;

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    pub steps: Option<u64>,
    pub time: Option<Span>,
    pub tokens: Option<u64>,
    pub usd: Option<Dollars>,
    /// Generations below the root, and tasks in the whole tree.
    pub depth: Option<u64>,
    pub children: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Dollars(pub f64);

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        (0.0..f64::INFINITY).contains(&amount).then_some(Self(amount)).ok_or("an amount of dollars must be 0 or more")
    }
}

impl std::str::FromStr for Dollars {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim_start_matches('$').parse::<f64>().map_err(|_| "write dollars like 1.50")?.try_into()
    }
}

/// Tokens and what they cost. The cached ones are part of the input.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub usd: f64,
}

impl Usage {
    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    /// What has been added since it was `earlier`.
    pub fn beyond(self, earlier: Self) -> Self {
        Self {
            input_tokens: self.input_tokens.saturating_sub(earlier.input_tokens),
            output_tokens: self.output_tokens.saturating_sub(earlier.output_tokens),
            cache_read_tokens: self.cache_read_tokens.saturating_sub(earlier.cache_read_tokens),
            cache_write_tokens: self.cache_write_tokens.saturating_sub(earlier.cache_write_tokens),
            usd: (self.usd - earlier.usd).max(0.0),
        }
    }

    pub fn priced(self, price: Option<Price>) -> Self {
        let Some(price) = price else { return self };
        let long = price.long.filter(|long| self.input_tokens > long.above);
        let fresh = self.input_tokens.saturating_sub(self.cache_read_tokens.saturating_add(self.cache_write_tokens));
        let input = fresh as f64 * price.input
            + self.cache_read_tokens as f64 * price.cache_read.unwrap_or(price.input)
            + self.cache_write_tokens as f64 * price.cache_write.unwrap_or(price.input);
        let output = self.output_tokens as f64 * price.output;
        Self { usd: long.map_or(input + output, |long| input * long.input + output * long.output) / 1e6, ..self }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(more.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(more.cache_write_tokens);
        self.usd += more.usd;
    }
}

/// A limit that was reached, in words that name the flag that raises it.
#[derive(Debug, Clone)]
pub struct Exceeded(pub String);

impl Exceeded {
    fn new(limit: impl std::fmt::Display, flag: &str) -> Self {
        Self(format!("the budget of {limit} is used up; run again with a higher {flag} to go on"))
    }

    fn tokens(most: u64) -> Self {
        Self::new(format_args!("{most} tokens"), "--max-tokens")
    }

    fn usd(most: f64) -> Self {
        Self::new(format_args!("${most}"), "--max-usd")
    }

    pub fn time(limit: Span) -> Self {
        Self::new(format_args!("{limit} of time"), "--timeout")
    }
}

/// How long a reply may be, and the limit that a longer one would pass.
pub struct Allowance {
    pub output_tokens: u64,
    pub limit: Exceeded,
    /// More is left, but other agents of the tree need it too.
    pub is_share: bool,
}

/// Makes a budget of two, by one rule for every limit.
macro_rules! each_limit {
    ($left:expr, $right:expr, |$a:ident, $b:ident| $rule:expr) => {
        each_limit!($left, $right, |$a, $b| $rule, steps time tokens usd depth children)
    };
    ($left:expr, $right:expr, |$a:ident, $b:ident| $rule:expr, $($limit:ident)*) => {
        Budget { $($limit: { let ($a, $b) = ($left.$limit, $right.$limit); $rule }),* }
    };
}

impl Budget {
    /// Fills in what is unset from `other`.
    pub fn or(self, other: Self) -> Self {
        each_limit!(self, other, |ours, theirs| ours.or(theirs))
    }

    /// The stricter of each limit.
    pub fn min(self, other: Self) -> Self {
        each_limit!(self, other, |ours, theirs| if ours.is_none() || (theirs.is_some() && theirs < ours) {
            theirs
        } else {
            ours
        })
    }

    /// The limits that are set here and differ from `before`.
    pub fn changed_from(self, before: Self) -> Self {
        each_limit!(self, before, |now, then| now.filter(|_| now != then))
    }

    /// The limits that `other` sets too.
    pub fn within_keys_of(self, other: Self) -> Self {
        each_limit!(self, other, |ours, theirs| theirs.and(ours))
    }

    /// The defaults of a tree grow with the `items` of a map. A limit on money makes three of them needless.
    pub fn with_defaults(self, items: u64) -> Self {
        let (items, hour) = (items.max(1), Span(Duration::from_secs(3600)));
        let shape = self.or(Self { depth: Some(3), children: Some(100 * items), ..Self::default() });
        let spend = Self { steps: Some(200), time: Some(hour), tokens: Some(20_000_000 * items), ..Self::default() };
        if self.usd.is_some() { shape } else { shape.or(spend) }
    }

    /// Whether a task's error is that it has reached these tokens or dollars.
    pub fn is_spend_limit_in(&self, error: &str) -> bool {
        self.tokens
            .map(Exceeded::tokens)
            .into_iter()
            .chain(self.usd.map(|most| Exceeded::usd(most.0)))
            .any(|limit| limit.0 == error)
    }

    /// Reserves a request's input on top of what is spent. `None` when nothing limits the reply.
    pub fn allow(
        &self,
        steps: u64,
        spent: Usage,
        input: Usage,
        price: Option<Price>,
    ) -> Result<Option<Allowance>, Exceeded> {
        if let Some(most) = self.steps.filter(|most| steps >= *most) {
            return Err(Exceeded::new(format_args!("{most} steps"), "--max-steps"));
        }
        let by_tokens = self.tokens.map(|most| Allowance {
            output_tokens: most.saturating_sub(spent.tokens().saturating_add(input.tokens())),
            limit: Exceeded::tokens(most),
            is_share: false,
        });
        let by_money = self.usd.map(|Dollars(most)| {
            let per_token = Usage { output_tokens: 1, ..input }.priced(price).usd - input.usd;
            // With free output the quotient is infinite, and the cast saturates.
            let output_tokens = ((most - spent.usd - input.usd) / per_token) as u64;
            Allowance { output_tokens, limit: Exceeded::usd(most), is_share: false }
        });
        match by_tokens.into_iter().chain(by_money).min_by_key(|allowance| allowance.output_tokens) {
            Some(allowance) if allowance.output_tokens < SMALLEST_REPLY => Err(allowance.limit),
            allowance => Ok(allowance),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn price(text: &str) -> Option<Price> {
        Some(toml::from_str(text).unwrap())
    }

    #[test]
    fn cached_tokens_and_long_prompts_have_their_own_prices() {
        let price = price(
            "input = 4\noutput = 20\ncache_read = 1\ncache_write = 5\nlong = {above = 5000000, input = 2, output = 1.5}",
        );
        let million = |input: u64| Usage {
            input_tokens: input * 1_000_000,
            output_tokens: 1_000_000,
            cache_read_tokens: 2_000_000,
            cache_write_tokens: 1_000_000,
            usd: 0.0,
        };
        assert_eq!(million(4).priced(price).usd, 4.0 + 2.0 + 5.0 + 20.0);
        assert_eq!(million(6).priced(price).usd, (12.0 + 2.0 + 5.0) * 2.0 + 30.0);
    }

    #[test]
    fn a_reply_may_use_only_what_is_left() {
        let price = price("input = 1000\noutput = 2000");
        let input = Usage { input_tokens: 500, ..Usage::default() }.priced(price);
        let budget = Budget { usd: Some(Dollars(1.501)), tokens: Some(10_000), ..Budget::default() };
        assert_eq!(budget.allow(0, input, input, price).unwrap().unwrap().output_tokens, 250);
        let tight = Budget { tokens: Some(1010), ..budget };
        assert!(tight.allow(0, input, input, price).err().unwrap().0.contains("--max-tokens"));
    }
}
