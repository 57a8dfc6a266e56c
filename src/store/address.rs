//! Store URLs. No error repeats any part of one, since a mistyped URL can put its password anywhere.

use super::Store;
use crate::model::Secret;
use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SCHEMES: &str =
    "sqlite:PATH, redis://, rediss://, redis+sentinel://, redis+cluster:// or postgres://";

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Sqlite(PathBuf),
    Redis(Server),
    Postgres(Server),
}

pub type Endpoint = (String, u16);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Server {
    pub scheme: String,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub endpoints: Vec<Endpoint>,
    pub path: Vec<String>,
    pub options: BTreeMap<String, Secret>,
    /// What relative paths in `options` count from.
    pub folder: PathBuf,
}

const REDIS_OPTIONS: &[&str] =
    &["ca", "cert", "key", "replica_acks", "sentinel_user", "sentinel_password"];
const POSTGRES_OPTIONS: &[&str] = &[
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "user",
    "password",
    "options",
    "application_name",
    "connect_timeout",
    "channel_binding",
    "target_session_attrs",
];

impl Address {
    pub fn parse(url: &str, folder: &Path) -> Result<Address, String> {
        let (scheme, rest) =
            url.trim().split_once(':').ok_or(format!("a store is one of {SCHEMES}"))?;
        let scheme = scheme.to_lowercase().replace("valkey", "redis");
        let (feature, built, address) = match scheme.as_str() {
            "sqlite" => {
                let path = rest.strip_prefix("//").unwrap_or(rest);
                if path.is_empty() || path == ":memory:" {
                    return Err("the SQLite store needs a file, as in `sqlite:solocron.db`".into());
                }
                ("sqlite", cfg!(feature = "sqlite"), Address::Sqlite(folder.join(path)))
            }
            "redis" | "rediss" | "redis+sentinel" | "rediss+sentinel" | "redis+cluster"
            | "rediss+cluster" => {
                let port = if scheme.ends_with("sentinel") { 26379 } else { 6379 };
                let server = Server::parse(scheme, rest, port, REDIS_OPTIONS, folder)?;
                server.check_redis()?;
                ("redis", cfg!(feature = "redis"), Address::Redis(server))
            }
            "postgres" | "postgresql" => {
                let server =
                    Server::parse("postgres".into(), rest, 5432, POSTGRES_OPTIONS, folder)?;
                server.check_postgres()?;
                ("postgres", cfg!(feature = "postgres"), Address::Postgres(server))
            }
            _ => return Err(format!("unknown kind of store; use {SCHEMES}")),
        };
        if built {
            Ok(address)
        } else {
            Err(format!("solocron was built without its `{feature}` feature"))
        }
    }

    /// Prepares a client. It connects when it is first used.
    pub fn open(&self, namespace: &str) -> Result<Arc<dyn Store>, String> {
        match self {
            #[cfg(feature = "sqlite")]
            Address::Sqlite(path) => Ok(Arc::new(super::sqlite::SqliteStore::new(path, namespace))),
            #[cfg(feature = "redis")]
            Address::Redis(server) => {
                Ok(Arc::new(super::redis::RedisStore::new(server, namespace)?))
            }
            #[cfg(feature = "postgres")]
            Address::Postgres(server) => {
                Ok(Arc::new(super::postgres::PostgresStore::new(server, namespace)?))
            }
            #[cfg(not(all(feature = "sqlite", feature = "redis", feature = "postgres")))]
            _ => Err(format!("this build cannot keep the namespace `{namespace}` in {self}")),
        }
    }

    pub fn passwords(&self) -> impl Iterator<Item = &str> {
        let server = match self {
            Address::Sqlite(_) => None,
            Address::Redis(server) | Address::Postgres(server) => Some(server),
        };
        server.into_iter().flat_map(|server| {
            let in_url = server.password.as_ref().map(Secret::expose);
            [in_url, server.option("password"), server.option("sentinel_password")]
                .into_iter()
                .flatten()
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Address::Sqlite(path) => write!(f, "sqlite:{}", path.display()),
            Address::Redis(server) | Address::Postgres(server) => {
                let endpoints: Vec<_> = server
                    .endpoints
                    .iter()
                    .map(|(host, port)| match host.contains(':') {
                        true => format!("[{host}]:{port}"),
                        false => format!("{host}:{port}"),
                    })
                    .collect();
                write!(f, "{}://{}", server.scheme, endpoints.join(","))?;
                server.path.iter().try_for_each(|part| write!(f, "/{part}"))
            }
        }
    }
}

impl Server {
    fn parse(
        scheme: String,
        rest: &str,
        default_port: u16,
        known: &[&str],
        folder: &Path,
    ) -> Result<Server, String> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let rest =
            rest.strip_prefix("//").ok_or(format!("`{scheme}:` must be followed by `//`"))?;
        let names_option =
            |text: &str| known.iter().any(|name| text.starts_with(&format!("{name}=")));
        // A password may hold `?`, `/` or `@` unescaped, and so may an option's value.
        let query_at =
            rest.match_indices('?').map(|(at, _)| at).find(|&at| names_option(&rest[at + 1..]));
        let credentials_end = rest[..query_at.unwrap_or(rest.len())].rfind('@');
        let (credentials, rest) =
            credentials_end.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let option = |pair: &str| match pair.split_once('=') {
            Some((name, value)) if known.contains(&name) => {
                Ok((name.to_owned(), decode(value).into()))
            }
            _ => Err(format!("the store URL has an unknown option; it takes {}", known.join(", "))),
        };
        let hosts = hosts.split(',').filter(|host| !host.is_empty());
        Ok(Server {
            scheme,
            user: (!user.is_empty()).then(|| decode(user)),
            password: (!password.is_empty()).then(|| decode(password).into()),
            endpoints: hosts.map(|host| endpoint(host, default_port)).collect::<Result<_, _>>()?,
            path: path.split('/').filter(|part| !part.is_empty()).map(decode).collect(),
            options: query
                .split('&')
                .filter(|pair| !pair.is_empty())
                .map(option)
                .collect::<Result<_, _>>()?,
            folder: folder.into(),
        })
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(Secret::expose)
    }

    /// The content of the file that an option names.
    pub fn read_option(&self, name: &str) -> Result<Option<Vec<u8>>, String> {
        let read = |path: &str| {
            let path = self.folder.join(path);
            std::fs::read(&path)
                .map_err(|error| format!("cannot read `{name}`, {}: {error}", path.display()))
        };
        self.option(name).map(read).transpose()
    }

    fn check_redis(&self) -> Result<(), String> {
        let is_number = |text: &str| text.parse::<u16>().is_ok();
        let (form, fits) = match (self.scheme.split_once('+').map(|(_, kind)| kind), &self.path[..])
        {
            (Some("sentinel"), path) => (
                "HOST:PORT,HOST:PORT/SERVICE",
                matches!(path, [_]) || matches!(path, [_, database] if is_number(database)),
            ),
            (Some(_), path) => ("HOST:PORT,HOST:PORT", path.is_empty()),
            (None, path) => (
                "[USER:PASSWORD@]HOST[:PORT][/DATABASE]",
                self.endpoints.len() == 1
                    && path.len() < 2
                    && path.iter().all(|database| is_number(database)),
            ),
        };
        if !fits || self.endpoints.is_empty() {
            Err(format!("write the store as {}://{form}", self.scheme))
        } else if self.user.is_some() && self.password.is_none() {
            Err("the store URL has a user but no password; a password alone is written `:PASSWORD@`".into())
        } else if !self.option("replica_acks").is_none_or(is_number) {
            Err("`replica_acks` takes a whole number".into())
        } else if ["ca", "cert"].iter().any(|name| self.option(name).is_some())
            && !self.scheme.starts_with("rediss")
        {
            Err("certificates need TLS: write `rediss` in place of `redis`".into())
        } else {
            self.check_pair("cert", "key")
        }
    }

    fn check_postgres(&self) -> Result<(), String> {
        let modes = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
        if self.path.len() > 1 || (self.endpoints.is_empty() && self.option("host").is_none()) {
            Err("write the store as postgres://USER:PASSWORD@HOST[:PORT]/DATABASE".into())
        } else if !self.option("sslmode").is_none_or(|mode| modes.contains(&mode)) {
            Err(format!("`sslmode` is one of {}", modes.join(", ")))
        } else {
            self.check_pair("sslcert", "sslkey")
        }
    }

    fn check_pair(&self, certificate: &str, key: &str) -> Result<(), String> {
        match self.option(certificate).is_some() == self.option(key).is_some() {
            true => Ok(()),
            false => Err(format!("a client certificate needs both `{certificate}` and `{key}`")),
        }
    }
}

fn endpoint(text: &str, default_port: u16) -> Result<Endpoint, String> {
    let bad = || "the store URL has a host or port that is not valid".to_owned();
    let (host, port) = match text.trim().rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port.parse().map_err(|_| bad())?),
        _ => (text.trim(), default_port),
    };
    url::Host::parse(host).map_err(|_| bad())?;
    Ok((host.trim_matches(['[', ']']).into(), port))
}

#[cfg(all(test, feature = "redis", feature = "postgres", feature = "sqlite"))]
mod tests {
    use super::*;

    #[test]
    fn addresses_show_without_their_secrets() {
        for (url, shown, password) in [
            ("redis://:a@b/c?d@cache", "redis://cache:6379", "a@b/c?d"),
            ("REDISS://me:p%40ss@[::1]:7000/2?ca=ca.pem", "rediss://[::1]:7000/2", "p@ss"),
            (
                "redis+sentinel://a,b:1/main?sentinel_password=x@y",
                "redis+sentinel://a:26379,b:1/main",
                "x@y",
            ),
            ("postgresql://app@db/cron?password=hunter2", "postgres://db:5432/cron", "hunter2"),
        ] {
            let address = Address::parse(url, Path::new("")).unwrap();
            assert_eq!(address.to_string(), shown);
            assert_eq!(address.passwords().collect::<Vec<_>>(), [password]);
            assert!(!format!("{address:?}").contains(password));
        }
    }

    #[test]
    fn errors_repeat_nothing_of_the_url() {
        for url in [
            "hunter2",
            "hunter2://x",
            "redis://:hunter2",
            "redis://hunter2@x",
            "redis://x/hunter2",
            "redis://x?hunter2=1",
        ] {
            assert!(!Address::parse(url, Path::new("")).unwrap_err().contains("hunter2"), "{url}");
        }
    }
}
