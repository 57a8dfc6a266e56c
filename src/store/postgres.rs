//! PostgreSQL. Every request is one statement with no session state, so poolers need no set-up.

use super::address::Server;
use super::on_failure::OnFailure;
use super::sql::{self, Keys};
use super::{Facts, Lane, Look, Reply, Request, Row, Sight, Store, StoreError, Write};
use crate::model::{Epoch, FORMAT, Key};
use crate::time::Time;
use crate::tls::{self, Verify};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use std::collections::HashMap;
use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio_postgres::config::{ChannelBinding, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

const FUNCTION: &str = include_str!("postgres.sql");
const EXCHANGE: &str = "SELECT * FROM solocron_exchange_2($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)";
const CLOCK: &str = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The advisory lock under which nodes that start together create the tables: "solocron".
const MIGRATION_LOCK: i64 = i64::from_be_bytes(*b"solocron");

type Params<'a> = [(&'a (dyn ToSql + Sync), Type)];
type Connecting = Shared<BoxFuture<'static, Result<Arc<Connection>, StoreError>>>;

pub struct PostgresStore {
    config: Config,
    tls: MakeRustlsConnect,
    name: String,
    namespace: String,
    lanes: Mutex<HashMap<Lane, Connecting>>,
}

struct Connection {
    client: Client,
    /// A commit whose wait for a synchronous standby was cancelled reports success, with a warning.
    warnings: Arc<AtomicU64>,
    _driver: AbortOnDropHandle<()>,
}

impl PostgresStore {
    pub fn new(server: &Server, namespace: &str) -> Result<PostgresStore, String> {
        let mut config = Config::new();
        for (host, port) in &server.endpoints {
            config.host(host).port(*port);
        }
        let password = server.password.as_ref().map(|password| password.expose());
        server.option("host").map(|host| config.host(host));
        server.user.as_deref().or(server.option("user")).map(|user| config.user(user));
        password.or(server.option("password")).map(|password| config.password(password));
        server.path.first().map(|database| config.dbname(database));
        server.option("options").map(|options| config.options(options));
        config.application_name(server.option("application_name").unwrap_or("solocron"));
        if server.option("channel_binding") == Some("require") {
            config.channel_binding(ChannelBinding::Require);
        }
        if server.endpoints.len() > 1 {
            config
                .target_session_attrs(TargetSessionAttrs::ReadWrite)
                .connect_timeout(CONNECT_TIMEOUT / 3);
        }
        let roots = match server.option("sslrootcert") {
            Some("system") => None,
            _ => server.read_option("sslrootcert")?,
        };
        // As libpq reads them, except that naming a CA without a mode asks for full verification.
        let (mode, verify) = match (server.option("sslmode"), server.option("sslrootcert")) {
            (Some("disable"), _) => (SslMode::Disable, Verify::Nothing),
            (Some("verify-full"), _) | (None, Some(_)) => (SslMode::Require, Verify::ChainAndName),
            (Some("verify-ca"), _) | (Some("require"), Some(_)) => {
                (SslMode::Require, Verify::Chain)
            }
            (Some("require"), None) => (SslMode::Require, Verify::Nothing),
            _ => (SslMode::Prefer, Verify::Nothing),
        };
        config.ssl_mode(mode);
        let identity = server.read_option("sslcert")?.zip(server.read_option("sslkey")?);
        let tls = MakeRustlsConnect::new(tls::client_config(roots.as_deref(), identity, verify)?);
        let name = super::Address::Postgres(server.clone()).to_string();
        Ok(PostgresStore {
            config,
            tls,
            name,
            namespace: namespace.into(),
            lanes: Mutex::default(),
        })
    }

    fn dial(&self) -> BoxFuture<'static, Result<Arc<Connection>, StoreError>> {
        let (config, tls, name) = (self.config.clone(), self.tls.clone(), self.name.clone());
        Box::pin(async move {
            let connected = tokio::time::timeout(CONNECT_TIMEOUT, config.connect(tls)).await;
            let connected = connected
                .map_err(|_| "timed out".to_owned())
                .and_then(|result| result.map_err(explain));
            let (client, mut connection) = connected.map_err(|cause| {
                StoreError::Unavailable(format!("cannot connect to {name}: {cause}"))
            })?;
            let warnings = Arc::new(AtomicU64::new(0));
            let count = warnings.clone();
            let driver = tokio::spawn(async move {
                while let Some(Ok(message)) =
                    std::future::poll_fn(|cx| connection.poll_message(cx)).await
                {
                    if matches!(message, AsyncMessage::Notice(notice) if notice.severity() == "WARNING")
                    {
                        count.fetch_add(1, Ordering::SeqCst);
                    }
                }
            });
            Ok(Arc::new(Connection { client, warnings, _driver: AbortOnDropHandle::new(driver) }))
        })
    }

    /// Runs `work` on the lane's connection. `Ok(None)` means that the tables do not exist yet.
    async fn on_lane<T, F>(
        &self,
        lane: Lane,
        work: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<Option<T>, StoreError>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>>,
    {
        let connecting =
            self.lanes.lock().unwrap().entry(lane).or_insert_with(|| self.dial().shared()).clone();
        let connection = connecting.await;
        let failure = OnFailure(Some(|| self.lanes.lock().unwrap().clear()));
        let connection = connection?;
        if connection.client.is_closed() {
            return Err(StoreError::Unavailable("the server closed the connection".into()));
        }
        let warnings = connection.warnings.load(Ordering::SeqCst);
        let value = match work(connection.clone()).await {
            Ok(_) if connection.warnings.load(Ordering::SeqCst) != warnings => {
                return Err(StoreError::Unknown(
                    "the commit came with a warning, and may not be replicated".into(),
                ));
            }
            Ok(value) => Some(value),
            Err(error) => match error.as_db_error() {
                Some(db)
                    if [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION]
                        .contains(db.code()) =>
                {
                    None
                }
                Some(db) if db.code().code() == "SC001" => {
                    return Err(StoreError::NewerFormat(db.message().parse().unwrap_or(i64::MAX)));
                }
                _ => return Err(StoreError::Unknown(explain(error))),
            },
        };
        failure.disarm();
        Ok(value)
    }

    async fn query(
        &self,
        lane: Lane,
        query: &str,
        params: &Params<'_>,
    ) -> Result<Option<Vec<tokio_postgres::Row>>, StoreError> {
        self.on_lane(lane, |connection| async move {
            connection.client.query_typed(query, params).await
        })
        .await
    }

    /// Several statements in one message are one transaction, which the server runs to its end.
    async fn migrate(&self, lane: Lane) -> Result<(), StoreError> {
        let (read_format, write_format) =
            (sql::READ_FORMAT, sql::WRITE_FORMAT.replace("$1", &FORMAT.to_string()));
        let schema = sql::SCHEMA;
        let script = format!(
            "SELECT pg_advisory_xact_lock({MIGRATION_LOCK});
             DO $migration$ BEGIN
                 IF to_regclass('solocron_format') IS NULL THEN {schema} {write_format};
                     ALTER TABLE solocron_records SET (fillfactor = 40);
                 END IF;
                 IF ({read_format}) > {FORMAT} THEN
                     RAISE EXCEPTION USING ERRCODE = 'SC001', MESSAGE = ({read_format})::text;
                 END IF;
             END $migration$;
             {FUNCTION}"
        );
        self.on_lane(
            lane,
            |connection| async move { connection.client.batch_execute(&script).await },
        )
        .await
        .map(drop)
    }

    async fn run_function(&self, request: Request) -> Result<Reply, StoreError> {
        let changes = &request.changes;
        let keys: Vec<&[u8]> = changes.iter().map(|change| change.key.as_bytes()).collect();
        let expects: Vec<i64> = changes.iter().map(|change| change.expect).collect();
        let (writes, bodies): (Vec<i32>, Vec<&[u8]>) = changes
            .iter()
            .map(|change| match &change.write {
                Write::Nothing => (0, &[][..]),
                Write::Put(body) => (if change.announce { 3 } else { 1 }, &body[..]),
                Write::Delete => (2, &[][..]),
            })
            .unzip();
        let next_group = |group: &mut i32, change: &super::Change| {
            Some(std::mem::replace(group, *group + i32::from(!change.linked)))
        };
        let groups: Vec<i32> = changes.iter().scan(0, next_group).collect();
        let notes = changes.iter().zip(&groups).flat_map(|(change, group)| {
            change.notes.iter().map(|(key, body)| (key.as_bytes(), *group, &body[..]))
        });
        let (note_keys, note_groups, note_bodies): (Vec<_>, Vec<_>, Vec<_>) = notes.collect();
        let params: &Params = &[
            (&self.namespace, Type::TEXT),
            (&i64::from(FORMAT), Type::INT8),
            (&request.seen, Type::INT8),
            (&request.epoch, Type::INT8),
            (&request.not_before.0, Type::INT8),
            (&request.not_after.0, Type::INT8),
            (&request.announced_after, Type::INT8),
            (&keys, Type::BYTEA_ARRAY),
            (&expects, Type::INT8_ARRAY),
            (&writes, Type::INT4_ARRAY),
            (&groups, Type::INT4_ARRAY),
            (&bodies, Type::BYTEA_ARRAY),
            (&note_keys, Type::BYTEA_ARRAY),
            (&note_groups, Type::INT4_ARRAY),
            (&note_bodies, Type::BYTEA_ARRAY),
            (&request.tag, Type::INT8),
        ];
        let mut rows = self.query(request.lane, EXCHANGE, params).await?;
        if rows.is_none() {
            self.migrate(request.lane).await?;
            rows = self.query(request.lane, EXCHANGE, params).await?;
        }
        let rows = rows.ok_or_else(|| {
            StoreError::Unavailable("some of solocron's tables have been dropped".into())
        })?;
        let header = rows.first().and_then(|first| first.try_get::<_, Vec<i64>>(4).ok());
        let Some(header) = header.filter(|header| header.get(5) == Some(&request.tag)) else {
            self.lanes.lock().unwrap().clear();
            return Err(StoreError::out_of_step());
        };
        let mut reply = Reply {
            accepted: header[0] == 1,
            now: Time(header[1]),
            stamp: header[2],
            epoch: Epoch { id: header[3], kept: Some(header[4]).filter(|&kept| kept >= 0) },
            ..Reply::default()
        };
        for found in &rows[1..] {
            match found.get::<_, i32>(0) {
                -2 => reply.announced.extend(keyed_row(found, 1)),
                index => reply.conflicts.push((index as usize, row(found, 2))),
            }
        }
        Ok(reply)
    }

    async fn read(&self, look: &Look) -> Result<Sight, StoreError> {
        let number = async |query| {
            Ok::<_, StoreError>(
                self.query(Lane::Other, query, &[]).await?.map(|rows| rows[0].get::<_, i64>(0)),
            )
        };
        if let Some(format) =
            number(sql::READ_FORMAT).await?.filter(|&format| format > FORMAT.into())
        {
            return Err(StoreError::NewerFormat(format));
        }
        let namespace = (&self.namespace as &(dyn ToSql + Sync), Type::TEXT);
        let rows = match sql::look(look, "= ANY ($2)") {
            (query, Keys::Each(keys)) => {
                self.query(Lane::Other, &query, &[namespace, (&keys, Type::BYTEA_ARRAY)]).await?
            }
            (query, Keys::Between(from, to)) => {
                self.query(
                    Lane::Other,
                    &query,
                    &[namespace, (&from, Type::BYTEA), (&to, Type::BYTEA)],
                )
                .await?
            }
        };
        let rows = rows.iter().flatten().filter_map(|found| keyed_row(found, 0)).collect();
        Ok(Sight { now: Time(number(CLOCK).await?.unwrap_or_default()), rows })
    }

    async fn inspect(&self) -> Result<Facts, StoreError> {
        let query = "SELECT name, setting FROM pg_settings
                     WHERE name IN ('server_version', 'fsync', 'synchronous_standby_names')
                     UNION ALL SELECT 'standbys', count(*)::text FROM pg_stat_replication
                     UNION ALL SELECT 'in_recovery', pg_is_in_recovery()::text";
        let rows = self.query(Lane::Other, query, &[]).await?;
        Ok(rows.iter().flatten().map(|row| (row.get(0), row.get(1))).collect())
    }
}

fn row(found: &tokio_postgres::Row, column: usize) -> Option<Row> {
    Some(Row {
        version: found.get::<_, Option<i64>>(column)?,
        body: found.get::<_, Vec<u8>>(column + 1).into(),
    })
}

fn keyed_row(found: &tokio_postgres::Row, column: usize) -> Option<(Key, Row)> {
    Some((String::from_utf8_lossy(found.get(column)).into(), row(found, column + 1)?))
}

fn explain(error: tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(db), _) => db.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl Store for PostgresStore {
    fn exchange(&self, request: Request) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(self.run_function(request))
    }

    fn look<'a>(&'a self, look: &'a Look) -> BoxFuture<'a, Result<Sight, StoreError>> {
        Box::pin(self.read(look))
    }

    fn facts(&self) -> BoxFuture<'_, Result<Facts, StoreError>> {
        Box::pin(self.inspect())
    }
}
