//! Checks the top level of a job list.

use super::alerts::Channels;
use super::expand::expand;
use super::jobs::JobChecker;
use super::source::Place;
use super::value::{Checked, Setting, Value};
use super::{Config, ConfigError};
use crate::host::Host;
use crate::lease::Session;
use crate::model::{Redactor, Secret, key};
use crate::node::Workload;
use crate::store::Address;
use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

const SHORTEST_TOKEN: usize = 16;
/// Never passed on to jobs, whatever they hold.
const OWN_VARIABLES: [&str; 3] = ["SOLOCRON_STORE", "SOLOCRON_TOKEN", "SOLOCRON_READ_TOKEN"];

/// Where a namespace is kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub address: Address,
    pub namespace: String,
}

/// Who may use the dashboard and its API, and where.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub listen: Option<SocketAddr>,
    pub token: Option<Secret>,
    pub read_token: Option<Secret>,
}

/// A job list that has passed every check.
pub struct Setup {
    /// `None` if no store is named, which only `check` lets pass.
    pub target: Option<Target>,
    pub access: Access,
    pub workload: Workload,
    pub node: Option<String>,
    pub shutdown_timeout: Option<Duration>,
    /// The variables that hold the node's own credentials.
    pub hidden_env: Vec<OsString>,
    pub warnings: Vec<String>,
}

impl Target {
    /// A session with the store, whose tasks run on `host`.
    pub fn open(&self, host: Arc<dyn Host>) -> Result<Arc<Session>, ConfigError> {
        let store = self
            .address
            .open(&self.namespace)
            .map_err(|cause| ConfigError::new(format!("store: {cause}")))?;
        Ok(Session::new(store, host))
    }
}

impl Config {
    pub(crate) fn target(&self) -> Result<Target, ConfigError> {
        let missing = "no store is named: set `store` in the job list, or pass --store. Nodes that each had a \
                       private one would all run every job. For one machine, use \"sqlite:solocron.db\"";
        self.named_target()?.ok_or_else(|| ConfigError::new(missing))
    }

    fn named_target(&self) -> Checked<Option<Target>> {
        let Some(store) = self.top.get("store") else { return Ok(None) };
        let mut address =
            store.check(Address::parse(expand(store)?.text.expose(), &store.place.folder()))?;
        if let Some(acks) = self.top.get("replica_acks") {
            let Address::Redis(server) = &mut address else {
                return Err(acks.problem("only a Redis store takes this"));
            };
            server.options.insert("replica_acks".into(), acks.number(0..=100)?.to_string().into());
        }
        let namespace = match self.top.get("namespace") {
            Some(setting) => {
                let name = expand(setting)?.text.expose().trim().to_owned();
                setting.check(key::check_name(&name))?;
                if name.contains(['{', '}']) {
                    return Err(setting.problem("a namespace cannot hold braces"));
                }
                name
            }
            None if matches!(address, Address::Sqlite(_)) => "default".into(),
            None => {
                return Err(store.place.problem(
                    "a shared store needs a namespace, so that applications do not take each other's ticks: \
                     set `namespace` in the job list, or pass --namespace",
                ));
            }
        };
        Ok(Some(Target { address, namespace }))
    }

    pub(crate) fn access(&self) -> Checked<Access> {
        let token = |name: &'static str, variable: &str| {
            let from_environment = std::env::var(variable).ok().filter(|token| !token.is_empty());
            let from_environment = from_environment.map(|token| {
                Setting::new(name, Value::Text(super::expand::escape(&token)), &Place::default())
            });
            let check = |setting: &Setting| match expand(setting)?.text.expose().trim() {
                token if token.len() < SHORTEST_TOKEN => {
                    Err(setting.problem(format!("use at least {SHORTEST_TOKEN} random characters")))
                }
                token if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                    Err(setting.problem("use only ASCII, without spaces"))
                }
                token => Ok(token.into()),
            };
            from_environment.as_ref().or(self.top.get(name)).map(check).transpose()
        };
        let listen = self.top.read("listen", |setting| {
            if !cfg!(feature = "dashboard") {
                return Err(setting.problem("solocron was built without its `dashboard` feature"));
            }
            let address = expand(setting)?
                .text
                .expose()
                .trim()
                .to_socket_addrs()
                .ok()
                .and_then(|mut all| all.next());
            address.ok_or_else(|| {
                setting.problem("expected an address and a port, like \"127.0.0.1:9464\"")
            })
        })?;
        Ok(Access {
            listen,
            token: token("token", OWN_VARIABLES[1])?,
            read_token: token("read_token", OWN_VARIABLES[2])?,
        })
    }

    pub(crate) fn setup(&self) -> Result<Setup, ConfigError> {
        if !self.problems.is_empty() {
            return Err(ConfigError(self.problems.clone()));
        }
        let (target, access) = (self.named_target()?, self.access()?);
        let mut store_secrets = Redactor::default();
        target
            .iter()
            .flat_map(|target| target.address.passwords())
            .for_each(|password| store_secrets.add(password));
        let mut channels = Channels::default();
        self.alerts.iter().try_for_each(|alert| channels.add(alert))?;
        let jobs = JobChecker::new(&self.defaults, &self.handlers, &channels, &store_secrets)
            .check_all(&self.jobs)?;
        let mut labels = self.top.read("labels", Setting::names)?.unwrap_or_default();
        labels.extend(Setting::list("label", &self.extra_labels, &Place::default()).names()?);
        if let Some(node) = &self.node {
            key::check_name(node).map_err(|cause| ConfigError::new(format!("node: {cause}")))?;
        }
        let mut warnings = self.warnings.clone();
        let mut mailtos = self
            .jobs
            .iter()
            .map(|job| &job.settings)
            .chain([&self.defaults])
            .filter_map(|settings| settings.get("mailto"));
        if let Some(mailto) = mailtos.find(|to| {
            channels.for_output.is_none() && to.text().is_ok_and(|to| !to.trim().is_empty())
        }) {
            warnings.push(format!("{}: no mail is sent until the job list has an [[alert]] with `smtp`; output goes to the log", mailto.place));
        }
        let max_concurrent =
            self.top.read("max_concurrent", |setting| setting.number(1..=10_000_000))?;
        Ok(Setup {
            hidden_env: self.hidden_env(target.as_ref()),
            target,
            access,
            workload: Workload {
                jobs,
                labels,
                max_concurrent: max_concurrent.map(|most| most as usize),
            },
            node: self.node.clone(),
            shutdown_timeout: self.top.read("shutdown_timeout", Setting::limit)?.flatten(),
            warnings,
        })
    }

    fn hidden_env(&self, target: Option<&Target>) -> Vec<OsString> {
        let variables =
            |setting: &Setting| expand(setting).map(|expanded| expanded.parts).unwrap_or_default();
        let passwords: Vec<&str> =
            target.iter().flat_map(|target| target.address.passwords()).collect();
        // In the store's URL, a variable may as well hold a host or a folder, which jobs may need.
        let in_store = self.top.get("store").map(variables).unwrap_or_default().into_iter().filter(
            |(_, value)| {
                let value =
                    percent_encoding::percent_decode_str(value.expose()).decode_utf8_lossy();
                !value.is_empty()
                    && passwords
                        .iter()
                        .any(|password| value.contains(password) || password.contains(&*value))
            },
        );
        let in_alerts = self.alerts.iter().flat_map(|alert| alert.table().unwrap_or_default());
        let in_alerts = in_alerts.filter(|setting| !["from", "to", "ca"].contains(&&*setting.name));
        let in_alerts =
            in_alerts.flat_map(|setting| setting.table().unwrap_or(std::slice::from_ref(setting)));
        let tokens = ["token", "read_token"].into_iter().filter_map(|name| self.top.get(name));
        let named = in_store
            .chain(tokens.chain(in_alerts).flat_map(variables))
            .map(|(name, _)| OsString::from(name));
        // The shell may have filled in `--store`, leaving no trace of the variable's name.
        let by_value = std::env::vars_os().filter(|(_, value)| {
            let value = value.to_string_lossy();
            let is_store = Address::parse(&value, "".as_ref())
                .is_ok_and(|other| other.passwords().any(|password| passwords.contains(&password)));
            is_store
                || passwords
                    .iter()
                    .any(|password| *password == value && password.len() >= Redactor::SHORTEST)
        });
        named
            .chain(by_value.map(|(name, _)| name))
            .chain(OWN_VARIABLES.map(OsString::from))
            .collect()
    }
}
