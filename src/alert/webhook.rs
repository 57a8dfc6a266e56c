//! Alerts as JSON, posted to a URL.

use super::Notice;
use crate::handler::http::{client, explain};
use crate::model::{Function, Secret};
use serde_json::json;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Webhook {
    pub url: Secret,
    /// Sends `{"text": …}` alone, as Slack and its imitators expect.
    pub slack: bool,
    pub headers: Vec<(String, Secret)>,
    pub ca_pem: Option<Vec<u8>>,
}

impl Webhook {
    pub fn into_handler(self) -> Function {
        let webhook = Arc::new(self);
        super::channel(move |notice| webhook.clone().post(notice))
    }

    async fn post(self: Arc<Self>, notice: Notice) -> Result<(), String> {
        // Slack reads `<…>` as a link or a mention.
        let escaped =
            || notice.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let body =
            if self.slack { json!({ "text": escaped(), "mrkdwn": false }) } else { json!(notice) };
        let mut request = client(self.ca_pem.as_deref())?.post(self.url.expose());
        for (name, value) in &self.headers {
            request = request.header(name, value.expose().as_bytes());
        }
        let response =
            request.header("content-type", "application/json").body(body.to_string()).send().await;
        match response.map_err(explain)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the webhook answered HTTP {status}")),
        }
    }
}
