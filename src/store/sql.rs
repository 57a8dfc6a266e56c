//! The tables and queries that SQLite and PostgreSQL share. Parameters are numbered in order of
//! first use, so `$n` means the same to both.

use super::Look;

/// SQLite takes any type name, and stores the blobs that it is given.
pub const SCHEMA: &str = "
CREATE TABLE IF NOT EXISTS solocron_format (version BIGINT NOT NULL);
CREATE TABLE IF NOT EXISTS solocron_namespaces (
    namespace TEXT PRIMARY KEY,
    stamp BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    kept BIGINT,
    server TEXT
);
CREATE TABLE IF NOT EXISTS solocron_records (
    namespace TEXT NOT NULL,
    key BYTEA NOT NULL,
    version BIGINT NOT NULL,
    announced BIGINT,
    body BYTEA NOT NULL,
    PRIMARY KEY (namespace, key)
);
CREATE INDEX IF NOT EXISTS solocron_announced ON solocron_records (namespace, announced)
    WHERE announced IS NOT NULL;
CREATE TABLE IF NOT EXISTS solocron_notes (
    namespace TEXT NOT NULL,
    key BYTEA NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (namespace, key)
);";

pub const READ_FORMAT: &str = "SELECT coalesce(max(version), 0) FROM solocron_format";
pub const WRITE_FORMAT: &str = "INSERT INTO solocron_format (version) VALUES ($1)";

const RECORDS: &str = "SELECT key, version, body FROM solocron_records WHERE namespace = $1";
const NOTES: &str = "SELECT key, CAST(0 AS BIGINT), body FROM solocron_notes WHERE namespace = $1";

pub enum Keys<'a> {
    Each(Vec<&'a [u8]>),
    /// From the first, up to but not including the second.
    Between(&'a [u8], Vec<u8>),
}

/// The query for a look, and its parameters after the namespace. `key_test` is how the dialect
/// compares `key` with `$2`.
pub fn look<'a>(look: &'a Look, key_test: &str) -> (String, Keys<'a>) {
    let each =
        |keys: &'a [crate::model::Key]| Keys::Each(keys.iter().map(|key| key.as_bytes()).collect());
    match look {
        Look::Records(keys) => (format!("{RECORDS} AND key {key_test}"), each(keys)),
        Look::Notes(keys) => (format!("{NOTES} AND key {key_test}"), each(keys)),
        Look::RecordsStartingWith(prefix) => {
            // No UTF-8 text holds the byte 0xff.
            let end = [prefix.as_bytes(), &[0xff]].concat();
            (format!("{RECORDS} AND key >= $2 AND key < $3"), Keys::Between(prefix.as_bytes(), end))
        }
    }
}
