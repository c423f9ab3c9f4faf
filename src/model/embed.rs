//! Turns texts into vectors, through any endpoint in OpenAI's format.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::{Model, catalog, http};
use crate::error::{Error, Result, with_sources};
use crate::home::Home;
use crate::home::config::Wire;
use crate::text;

pub struct Embedder {
    model: Model,
    client: reqwest::Client,
}

/// Only its direction counts.
pub type Vector = Vec<i8>;

#[derive(Deserialize)]
struct Answer {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Embedder {
    pub fn configured(home: &Home) -> Result<Option<Self>> {
        let Some(id) = &home.config.embedding_model else { return Ok(None) };
        let mut model = catalog::find(home, id)?;
        if model.wire == Wire::Messages {
            return Err(Error::usage(format!(
                "embedding_model: {id} has no endpoint for embeddings in OpenAI's format"
            )));
        }
        let base = model.url.path().trim_end_matches("/responses").trim_end_matches("/chat/completions").to_owned();
        model.url.set_path(&format!("{base}/embeddings"));
        let client = http::client_for(&model.url).map_err(Error::fault)?.build().map_err(Error::fault)?;
        Ok(Some(Self { model, client }))
    }

    pub fn id(&self) -> &str {
        &self.model.id
    }

    pub async fn embed(&self, texts: &[String], patience: Duration) -> Result<Vec<Vector>> {
        let failed = |cause: String| Error::fault(format!("{}: {cause}", self.model.id));
        let mut body = json!({"model": self.model.name, "input": texts, "encoding_format": "float"});
        self.model.extra.iter().for_each(|(key, value)| body[key] = value.clone());
        let request =
            self.client.post(self.model.url.clone()).timeout(patience).header("content-type", "application/json");
        let request =
            self.model.key.iter().fold(request, |request, key| request.bearer_auth(key)).body(body.to_string());
        let response = request.send().await.map_err(|error| failed(with_sources(&error.without_url())))?;
        let status = response.status();
        let body = http::read_body(response, 4 * text::INPUT_LIMIT).await.map_err(failed)?;
        let answer = serde_json::from_slice::<Answer>(&body).ok().filter(|answer| answer.data.len() == texts.len());
        let refusal = || failed(format!("HTTP {status}: {}", text::one_line(&String::from_utf8_lossy(&body), 300)));
        let mut data = answer.ok_or_else(refusal)?.data;
        data.sort_by_key(|one| one.index);
        Ok(data.iter().map(|one| shrink(&one.embedding)).collect())
    }
}

/// A byte for each number, with the largest at the end of its range.
fn shrink(numbers: &[f32]) -> Vector {
    let largest = numbers.iter().fold(f32::MIN_POSITIVE, |largest, number| number.abs().max(largest));
    numbers.iter().map(|number| (number / largest * 127.0).round() as i8).collect()
}
