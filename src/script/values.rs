//! Lua values as JSON, and back.

use mlua::{Error, Lua, LuaSerdeExt, Result, Table};
use serde_json::{Map, Value};

/// Deeper than a journal's reader would go, and where a table that holds itself ends up.
const MOST_DEPTH: usize = 100;
/// A table can hold one value many times over, so its JSON can outgrow the script's own memory.
const MOST_BYTES: usize = 256 << 20;

/// `null` becomes `nil`, so that `if row.field then` means what it seems to.
pub fn to_lua(lua: &Lua, value: &Value) -> Result<mlua::Value> {
    lua.to_value_with(
        value,
        mlua::serde::SerializeOptions::new().serialize_none_to_null(false).serialize_unit_to_null(false),
    )
}

/// Refuses what JSON cannot hold, where a general converter would drop it without a word.
pub fn from_lua(lua: &Lua, value: &mlua::Value) -> Result<Value> {
    Converter { list_mark: lua.array_metatable(), room: MOST_BYTES }.value(value, 0)
}

struct Converter {
    /// The metatable of a table that was a JSON list, by which an empty one stays a list.
    list_mark: Table,
    room: usize,
}

impl Converter {
    fn value(&mut self, value: &mlua::Value, depth: usize) -> Result<Value> {
        let size = size_of::<Value>() + value.as_string().map_or(0, |text| text.as_bytes().len());
        self.room = self.room.checked_sub(size).ok_or_else(|| Error::runtime("a value is too large to pass to eva"))?;
        Ok(match value {
            mlua::Value::Nil => Value::Null,
            mlua::Value::Boolean(truth) => (*truth).into(),
            mlua::Value::Integer(number) => (*number).into(),
            mlua::Value::Number(number) if number.is_finite() => (*number).into(),
            mlua::Value::String(text) => {
                text.to_str().map_err(|_| Error::runtime("a string is not UTF-8"))?.to_string().into()
            }
            mlua::Value::Table(table) if depth < MOST_DEPTH => self.table(table, depth + 1)?,
            mlua::Value::Table(_) => return Err(Error::runtime("a table holds itself, or is nested too deeply")),
            other => return Err(Error::runtime(format!("JSON cannot hold this {}", other.type_name()))),
        })
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<Value> {
        let pairs = table.pairs::<mlua::Value, mlua::Value>().collect::<Result<Vec<_>>>()?;
        let place = |key: &mlua::Value| key.as_usize().filter(|at| (1..=2 * pairs.len() + 8).contains(at));
        let places: Option<Vec<_>> = pairs.iter().map(|(key, _)| place(key)).collect();
        if let Some(places) =
            places.filter(|places| !places.is_empty() || table.metatable().as_ref() == Some(&self.list_mark))
        {
            let mut list = vec![Value::Null; places.iter().copied().max().unwrap_or(0)];
            for (at, (_, value)) in places.into_iter().zip(&pairs) {
                list[at - 1] = self.value(value, depth)?;
            }
            return Ok(list.into());
        }
        let mut object = Map::new();
        for (key, value) in &pairs {
            let key = self.value(key, depth)?;
            object.insert(crate::text::of_value(&key), self.value(value, depth)?);
        }
        object.sort_keys();
        Ok(object.into())
    }
}
