//! Takes secrets out of a pack, and leaves it one that runs.

use serde_json::Value;

use crate::home::shapes::{mask_private_keys, mask_secret_shapes, secret_shape};

/// A member's name may be what shows that its value is a secret, or be one itself.
pub fn mask_value(value: &mut Value, mask: &impl Fn(&str) -> String) {
    match value {
        Value::Object(members) => {
            let member = |(key, mut value): (String, Value)| {
                mask_value(&mut value, mask);
                let is_named = value
                    .as_str()
                    .and_then(|text| secret_shape(&format!("{key} {text}")))
                    .is_some_and(|place| place.start > key.len());
                (mask(&key), if is_named { "[masked]".into() } else { value })
            };
            *members = std::mem::take(members).into_iter().map(member).collect();
        }
        Value::Array(list) => list.iter_mut().for_each(|value| mask_value(value, mask)),
        Value::String(text) => *text = mask(text),
        _ => {}
    }
}

/// In a script, only a string can be a secret. `password = input2` is code.
pub fn mask_quoted(source: &str) -> String {
    let line = |line: &str| match secret_shape(line) {
        Some(place) if line[..place.start].matches(['"', '\'', '`']).count() % 2 == 1 => {
            mask_secret_shapes(line).into_owned()
        }
        _ => line.to_owned(),
    };
    mask_private_keys(source).split_inclusive('\n').map(line).collect()
}
