//! Connections to Redis servers. Plain multiplexed ones never resend or reconnect, which the
//! library's cluster and managed connections would do behind a claim's back.

use super::super::address::{Endpoint, Server};
use super::super::{Lane, StoreError};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    RedisConnectionInfo, TlsCertificates,
};
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

type Connecting = Shared<BoxFuture<'static, Result<MultiplexedConnection, StoreError>>>;

/// Connects with one set of credentials, and keeps a connection for each server and lane.
pub struct Dialer {
    login: RedisConnectionInfo,
    tls: Option<TlsCertificates>,
    open: Mutex<HashMap<(Endpoint, Lane), Connecting>>,
}

impl Dialer {
    pub fn new(
        server: &Server,
        user: Option<&str>,
        password: Option<&str>,
        database: i64,
    ) -> Result<Dialer, String> {
        let mut login = RedisConnectionInfo::default().set_db(database);
        if let Some(user) = user {
            login = login.set_username(user);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        let tls = if server.scheme.starts_with("rediss") {
            crate::tls::install_provider();
            let identity = server.read_option("cert")?.zip(server.read_option("key")?);
            let client_tls = identity
                .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
            Some(TlsCertificates { client_tls, root_cert: server.read_option("ca")? })
        } else {
            None
        };
        Ok(Dialer { login, tls, open: Mutex::default() })
    }

    /// A caller that gives up leaves the attempt to the next, so a slow handshake still completes.
    pub async fn connection(
        &self,
        endpoint: &Endpoint,
        lane: Lane,
    ) -> Result<MultiplexedConnection, StoreError> {
        let slot = (endpoint.clone(), lane);
        let connecting = {
            let mut open = self.open.lock().unwrap();
            open.entry(slot.clone()).or_insert_with(|| self.dial(endpoint).shared()).clone()
        };
        connecting.await.inspect_err(|_| drop(self.open.lock().unwrap().remove(&slot)))
    }

    pub fn dial(
        &self,
        (host, port): &Endpoint,
    ) -> BoxFuture<'static, Result<MultiplexedConnection, StoreError>> {
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls {
                host: host.clone(),
                port: *port,
                insecure: false,
                tls_params: None,
            },
            None => ConnectionAddr::Tcp(host.clone(), *port),
        };
        let name = address.to_string();
        let (login, tls) = (self.login.clone(), self.tls.clone());
        let connect = async move {
            let tcp = TcpSettings::default().set_nodelay(true);
            let info =
                address.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp);
            let client = match tls {
                Some(tls) => Client::build_with_tls(info, tls)?,
                None => Client::open(info)?,
            };
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(Some(CONNECT_TIMEOUT))
                .set_response_timeout(None);
            client.get_multiplexed_async_connection_with_config(&config).await
        };
        let explain =
            move |error| StoreError::Unavailable(format!("cannot connect to {name}: {error}"));
        connect.map(|result| result.map_err(explain)).boxed()
    }

    /// Requests in flight keep their connection; later ones get a new one.
    pub fn hang_up(&self, endpoint: &Endpoint) {
        self.open.lock().unwrap().retain(|(open, _), _| open != endpoint);
    }
}
