//! Text that must not reach a log, an error or the store.

use std::borrow::Cow;
use std::fmt;

/// Has no `Display`, and a `Debug` that hides it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Secret {
        Secret(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Redactor::MASK)
    }
}

/// Takes a job's secrets out of what it prints.
#[derive(Clone, Debug, Default)]
pub struct Redactor(Vec<Secret>);

impl Redactor {
    const MASK: &str = "[secret]";
    /// Masking anything shorter would garble ordinary output, and give the secret away by context.
    pub const SHORTEST: usize = 6;

    pub fn add(&mut self, secret: &str) {
        // Output is redacted a line at a time.
        let lines = secret.lines().map(str::trim).filter(|line| line.len() >= Self::SHORTEST);
        self.0.extend(lines.map(Secret::from));
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.0.len()));
        self.0.dedup();
    }

    pub fn longest(&self) -> usize {
        self.0.first().map_or(0, |secret| secret.0.len())
    }

    pub fn apply<'a>(&self, mut text: Cow<'a, str>) -> Cow<'a, str> {
        for secret in &self.0 {
            if text.contains(secret.expose()) {
                text = text.replace(secret.expose(), Self::MASK).into();
            }
        }
        text
    }
}
