//! `eva emit`.

use serde_json::Value;

use super::{Place, run};
use crate::agent::desk::{self, Errand};
use crate::error::{At, Error, Result};
use crate::task::bulletin::{Emitted, Entry, HomeEvent, PAYLOAD_LIMIT};

#[derive(clap::Args)]
pub struct Arguments {
    /// Such as /deploy/done
    topic: String,
    /// The payload; - reads it from standard input [default: {}]
    #[arg(value_name = "JSON", allow_hyphen_values = true)]
    payload: Option<String>,
}

pub fn run(place: &Place, Arguments { topic, payload }: Arguments) -> Result<u8> {
    let text = match payload {
        Some(dash) if dash == "-" => run::read_piped(PAYLOAD_LIMIT)?,
        given => given.unwrap_or("{}".into()),
    };
    let mut payload: Value = crate::text::parse_json(&text).input_at("the payload is not JSON")?;
    match place {
        Place::Inside(desk) => desk::send(desk, &Errand::Emit(topic, payload))?,
        Place::Outside(home) => {
            crate::model::catalog::secrets(home).mask_value(&mut payload, &[]);
            Entry::new(HomeEvent::Emitted(Emitted::new(&topic, payload).map_err(Error::usage)?)).publish(home)?;
        }
    }
    Ok(0)
}
