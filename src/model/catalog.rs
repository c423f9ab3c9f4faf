//! Finds a model by its name: the provider's address and key, and the model's limits and prices.

use std::collections::BTreeMap;

use url::Url;

use super::Model;
use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::home::config::{ModelConfig, Wire};

const MODELS: &str = include_str!("models.toml");

/// The model of a scenario. It needs no key, and no request reaches its address.
const SCRIPTED: &str = "pack/replies";

struct Preset {
    name: &'static str,
    wire: Wire,
    base_url: &'static str,
    url_variable: &'static str,
    key: &'static str,
    /// The model that is used when none is named and the key is set.
    default: &'static str,
}

#[rustfmt::skip]
const PRESETS: [Preset; 7] = [
    Preset { name: "anthropic", wire: Wire::Messages, base_url: "https://api.anthropic.com", url_variable: "ANTHROPIC_BASE_URL", key: "ANTHROPIC_API_KEY", default: "claude-opus-5-5" },
    Preset { name: "openai", wire: Wire::Responses, base_url: "https://api.openai.com/v1", url_variable: "OPENAI_BASE_URL", key: "OPENAI_API_KEY", default: "gpt-6.2-sol" },
    Preset { name: "openai-chat", wire: Wire::Chat, base_url: "https://api.openai.com/v1", url_variable: "OPENAI_BASE_URL", key: "OPENAI_API_KEY", default: "" },
    Preset { name: "gemini", wire: Wire::Chat, base_url: "https://generativelanguage.googleapis.com/v1beta/openai", url_variable: "", key: "GEMINI_API_KEY", default: "gemini-4-hydrogen" },
    Preset { name: "deepseek", wire: Wire::Chat, base_url: "https://api.deepseek.com", url_variable: "", key: "DEEPSEEK_API_KEY", default: "deepseek-flash" },
    Preset { name: "openrouter", wire: Wire::Chat, base_url: "https://openrouter.ai/api/v1", url_variable: "", key: "OPENROUTER_API_KEY", default: "anthropic/claude-opus-5.5" },
    Preset { name: "ollama", wire: Wire::Chat, base_url: "http://localhost:11434/v1", url_variable: "", key: "OLLAMA_API_KEY", default: "" },
];

const SET_UP: &str = "set one up with one of these, in the environment or as lines in the `env` file of eva's home:
  export ANTHROPIC_API_KEY=...    (or OPENAI_API_KEY, GEMINI_API_KEY, DEEPSEEK_API_KEY, OPENROUTER_API_KEY)
  export EVA_MODEL=ollama/NAME
  export EVA_MODEL=openai-chat/NAME OPENAI_BASE_URL=http://localhost:8080/v1";

/// The variables that hold any provider's key.
pub fn key_variables(home: &Home) -> Vec<String> {
    let configured = home.config.providers.values().filter_map(|provider| provider.key.clone());
    PRESETS.iter().map(|preset| preset.key.into()).chain(configured).collect()
}

/// What must be masked where no task's policy passes any of it on.
pub fn secrets(home: &Home) -> crate::home::secrets::Secrets {
    crate::home::secrets::Secrets::new(&home.env, &key_variables(home), |_| false)
}

/// The variables that a model's address and key come from here, or that it needs and lacks.
pub fn variables(home: &Home, id: &str) -> Vec<String> {
    let provider = id.split('/').next().unwrap_or_default();
    let preset = PRESETS.iter().find(|preset| preset.name == provider);
    let key =
        home.config.providers.get(provider).and_then(|own| own.key.as_deref()).or(preset.map(|preset| preset.key));
    let key = key.filter(|key| home.env.get(key).is_some() || find(home, id).is_err());
    let url = preset.map(|preset| preset.url_variable).filter(|name| home.env.get(name).is_some());
    key.into_iter().chain(url).map(String::from).collect()
}

/// The name of the model to use. `last` is the one that the task used before.
pub fn choose(home: &Home, named: Option<&str>, last: Option<&str>) -> Result<String> {
    let by_key = || {
        let preset = PRESETS.iter().find(|preset| !preset.default.is_empty() && home.env.get(preset.key).is_some())?;
        Some(format!("{}/{}", preset.name, preset.default))
    };
    let chosen = home
        .stage
        .as_ref()
        .map(|_| SCRIPTED)
        .or(named)
        .or(home.env.get("EVA_MODEL"))
        .or(home.config.model.as_deref())
        .or(last);
    chosen.map(String::from).or_else(by_key).ok_or_else(|| Error::usage("no model is set").hint(SET_UP))
}

pub fn find(home: &Home, id: &str) -> Result<Model> {
    let unknown = || {
        let providers =
            PRESETS.iter().map(|preset| preset.name).chain(home.config.providers.keys().map(String::as_str));
        let hint = format!(
            "write it as PROVIDER/NAME, where PROVIDER is one of: {}",
            providers.collect::<Vec<_>>().join(", ")
        );
        Error::usage(format!("the model `{id}` has no known provider")).hint(hint)
    };
    let (provider, name) = id.split_once('/').filter(|(_, name)| !name.is_empty()).ok_or_else(unknown)?;
    let preset = PRESETS.iter().find(|preset| preset.name == provider);
    let mut configured = home.config.providers.get(provider).cloned().unwrap_or_default();
    if id == SCRIPTED && home.stage.is_some() {
        configured.base_url = Some("http://pack.invalid".into());
    }
    let own_url = preset.and_then(|preset| home.env.get(preset.url_variable)).or(configured.base_url.as_deref());
    let base_url = own_url.or(preset.map(|preset| preset.base_url)).ok_or_else(unknown)?;
    let wire = configured.wire.or(preset.map(|preset| preset.wire)).unwrap_or(Wire::Chat);
    let url = Url::parse(base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or_else(|| {
        Error::usage(format!("the address of `{provider}`, {base_url}, must start with http:// or https://"))
    })?;
    let base_path = url.path().trim_end_matches('/');
    url.set_path(&match wire {
        Wire::Chat => format!("{base_path}/chat/completions"),
        Wire::Responses => format!("{base_path}/responses"),
        Wire::Messages => format!("{}/v1/messages", base_path.trim_end_matches("/v1")),
    });

    let variable = configured.key.as_deref().or(preset.map(|preset| preset.key)).unwrap_or_default();
    let key = home.env.get(variable).map(String::from);
    let needs_key = configured.key.is_some() || (own_url.is_none() && url.scheme() == "https");
    if key.is_none() && needs_key {
        return Err(Error::usage(format!("the model `{id}` needs {variable}, which is not set")).hint(SET_UP));
    }
    if key.as_ref().is_some_and(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Error::usage(format!("{variable} has a space or another character that no key has")));
    }

    let (shipped, own) =
        (shipped(&id.replacen("openai-chat/", "openai/", 1))?, home.config.models.get(id).cloned().unwrap_or_default());
    Ok(Model {
        id: id.into(),
        provider: provider.into(),
        name: name.into(),
        wire,
        url,
        key,
        context_tokens: own.context_tokens.or(shipped.context_tokens),
        max_output_tokens: own.max_output_tokens.or(shipped.max_output_tokens),
        always_limit_output: own.max_output_tokens.is_some() || wire == Wire::Messages,
        price: own.usd_per_million.or(shipped.usd_per_million).or(home.stage.as_ref().map(|_| Default::default())),
        extra: own.extra,
        stall_timeout: home.config.stall_timeout,
        client: Default::default(),
        transcript: Default::default(),
    })
}

impl Model {
    pub fn need_price(&self) -> Result<()> {
        let id = &self.id;
        let cure =
            format!("add to config.toml:\n[models.\"{id}\"]\nusd_per_million = {{ input = 3.0, output = 15.0 }}");
        self.price.map(drop).ok_or_else(|| {
            Error::usage(format!("a limit in dollars needs a price, and none is known for {id}")).hint(cure)
        })
    }
}

fn shipped(id: &str) -> Result<ModelConfig> {
    let start = format!("\"{id}\" =");
    let Some(line) = MODELS.lines().find(|line| line.starts_with(&start)) else { return Ok(ModelConfig::default()) };
    Ok(toml::from_str::<BTreeMap<String, ModelConfig>>(line).at("models.toml")?.remove(id).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shipped_model_is_found_with_its_price() {
        let table: BTreeMap<String, ModelConfig> = toml::from_str(MODELS).unwrap();
        assert!(table.len() > 10 && table.contains_key("anthropic/claude-opus-5-5"));
        assert!(table.keys().all(|id| shipped(id).unwrap().usd_per_million.is_some()));
    }
}
