//! Alerts, and the output of crontab lines under `MAILTO`, by SMTP.

use super::Notice;
use crate::model::{Function, Secret};
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use std::sync::Arc;

const LONGEST_SUBJECT: usize = 200;

pub struct Mailer {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
    to: Vec<Mailbox>,
}

pub fn mailbox(text: &str) -> Result<Mailbox, String> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a mail address"))
}

impl Mailer {
    pub fn new(url: &Secret, from: Mailbox, to: Vec<Mailbox>) -> Result<Mailer, String> {
        crate::tls::install_provider();
        let invalid =
            || "write it as smtps://USER:PASSWORD@HOST, or smtp://HOST:587?tls=required".to_owned();
        let mut url = url::Url::parse(url.expose()).map_err(|_| invalid())?;
        let names_tls = url.query_pairs().any(|(name, _)| name == "tls");
        if url.scheme() == "smtp" && url.password().is_some() && !names_tls {
            // A password is never sent in the clear by default.
            url.query_pairs_mut().append_pair("tls", "required");
        }
        let transport = AsyncSmtpTransport::<Tokio1Executor>::from_url(url.as_str())
            .map_err(|_| invalid())?
            .build();
        Ok(Mailer { transport, from, to })
    }

    pub fn into_handler(self) -> Function {
        let mailer = Arc::new(self);
        super::channel(move |notice| mailer.clone().send(notice))
    }

    async fn send(self: Arc<Self>, notice: Notice) -> Result<(), String> {
        let (to, body) = match notice.alert.mail {
            Some((to, printed)) => (self.recipients(&to)?, printed),
            None => (
                self.to.clone(),
                format!("{}\n\nMore: solocron history, logs and status.\n", notice.text),
            ),
        };
        // A channel that serves only `MAILTO` has no recipient for its test.
        let to = if to.is_empty() { vec![self.from.clone()] } else { to };
        let subject: String =
            notice.text.chars().take_while(|c| !c.is_control()).take(LONGEST_SUBJECT).collect();
        let message = Message::builder()
            .from(self.from.clone())
            .subject(subject)
            .header(ContentType::TEXT_PLAIN);
        let message = to.into_iter().fold(message, |message, to| message.to(to)).body(body);
        let sent = self.transport.send(message.map_err(|error| error.to_string())?).await;
        sent.map(drop).map_err(|error| error.to_string())
    }

    /// A crontab may name a local account, such as `root`. It gets the sender's domain.
    fn recipients(&self, list: &str) -> Result<Vec<Mailbox>, String> {
        let recipient = |name: &str| match name.contains('@') {
            true => mailbox(name),
            false => mailbox(&format!("{name}@{}", self.from.email.domain())),
        };
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(recipient).collect()
    }
}
