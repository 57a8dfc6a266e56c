//! The embedded store: one file, shared by the processes of one machine, on that machine's clock.
//!
//! One thread owns the connection, so a slow disk or another process's lock blocks no task.

use super::rules::{self, Meta};
use super::sql::{self, Keys};
use super::{Change, Facts, Look, Reply, Request, Row, Sight, Store, StoreError, Write};
use crate::model::{Epoch, FORMAT, Key, Stamp};
use crate::time::Time;
use futures_util::future::BoxFuture;
use rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior, params};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

const BUSY_PATIENCE: Duration = Duration::from_secs(2);

type Task = Box<dyn FnOnce(&mut Database) + Send>;

pub struct SqliteStore {
    tasks: mpsc::Sender<Task>,
}

struct Database {
    path: PathBuf,
    namespace: String,
    connection: Option<Connection>,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        StoreError::Unavailable(error.to_string())
    }
}

impl SqliteStore {
    pub fn new(path: &Path, namespace: &str) -> SqliteStore {
        let (tasks, queue) = mpsc::channel::<Task>();
        let mut database =
            Database { path: path.into(), namespace: namespace.into(), connection: None };
        std::thread::spawn(move || queue.into_iter().for_each(|task| task(&mut database)));
        SqliteStore { tasks }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (answer, answered) = oneshot::channel();
        let task = move |database: &mut Database| {
            if !answer.is_closed() {
                let _ = answer.send(work(database));
            }
        };
        let _ = self.tasks.send(Box::new(task));
        answered
            .await
            .unwrap_or_else(|_| Err(StoreError::Unknown("the SQLite thread stopped".into())))
    }
}

impl Store for SqliteStore {
    fn exchange(&self, request: Request) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(self.run(move |database| database.exchange(&request)))
    }

    fn look<'a>(&'a self, look: &'a Look) -> BoxFuture<'a, Result<Sight, StoreError>> {
        let look = look.clone();
        Box::pin(self.run(move |database| database.look(&look)))
    }

    fn facts(&self) -> BoxFuture<'_, Result<Facts, StoreError>> {
        Box::pin(self.run(|database| {
            let (connection, _) = database.open()?;
            let journal_mode = connection.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
            let facts =
                [("sqlite_version", rusqlite::version().into()), ("journal_mode", journal_mode)];
            Ok(facts.map(|(name, value)| (name.to_owned(), value)).into())
        }))
    }
}

impl Database {
    fn open(&mut self) -> Result<(&mut Connection, &str), StoreError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => connect(&self.path)?,
        };
        Ok((self.connection.insert(connection), &self.namespace))
    }

    fn exchange(&mut self, request: &Request) -> Result<Reply, StoreError> {
        let (connection, namespace) = self.open()?;
        // Most requests turn out to write nothing, and so need not wait for the write lock.
        let may_write = request.changes.iter().any(|change| change.write != Write::Nothing);
        let mut behavior =
            if may_write { TransactionBehavior::Immediate } else { TransactionBehavior::Deferred };
        loop {
            let transaction = connection.transaction_with_behavior(behavior)?;
            check_format(&transaction)?;
            let before = read_meta(&transaction, namespace)?;
            let mut meta = before;
            let (mut reply, changes) = rules::decide(&mut meta, request, now(), false, |key| {
                let query = "SELECT key, version, body FROM solocron_records WHERE namespace = $1 AND key = $2";
                rows(&transaction, query, params![namespace, key.as_bytes()])
                    .map(|mut rows| rows.pop().map(|(_, row)| row))
            })?;
            if meta != before {
                if matches!(behavior, TransactionBehavior::Deferred) {
                    behavior = TransactionBehavior::Immediate;
                    continue;
                }
                write_meta(&transaction, namespace, meta)?;
                changes
                    .iter()
                    .try_for_each(|change| apply(&transaction, namespace, change, meta.stamp))?;
            }
            if let Some(after) = request.announced_after.filter(|_| reply.accepted) {
                let query =
                    "SELECT key, version, body FROM solocron_records INDEXED BY solocron_announced
                             WHERE namespace = $1 AND announced > $2";
                reply.announced = rows(&transaction, query, params![namespace, after])?;
            }
            transaction.commit().map_err(|error| StoreError::Unknown(error.to_string()))?;
            return Ok(reply);
        }
    }

    fn look(&mut self, look: &Look) -> Result<Sight, StoreError> {
        let mut sight = Sight { now: now(), rows: Vec::new() };
        if self.connection.is_none() && !self.path.exists() {
            return Ok(sight);
        }
        let (connection, namespace) = self.open()?;
        let transaction = connection.transaction()?;
        check_format(&transaction)?;
        match sql::look(look, "= $2") {
            (query, Keys::Each(keys)) => {
                for key in keys {
                    sight.rows.extend(rows(&transaction, &query, params![namespace, key])?);
                }
            }
            (query, Keys::Between(from, to)) => {
                sight.rows = rows(&transaction, &query, params![namespace, from, to])?
            }
        }
        Ok(sight)
    }
}

fn now() -> Time {
    jiff::Timestamp::now().into()
}

fn connect(path: &Path) -> Result<Connection, StoreError> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)
            .map_err(|error| StoreError::Unavailable(error.to_string()))?;
    }
    let mut connection = Connection::open(path)?;
    // SQLite's own handler backs off to 100 ms, and so starves one process while another is busy.
    connection.busy_handler(Some(|tries| {
        std::thread::sleep(Duration::from_micros(200));
        Duration::from_micros(200) * (tries as u32) < BUSY_PATIENCE
    }))?;
    // Switching to WAL does not use the busy handler.
    let started = Instant::now();
    while let Err(error) =
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    {
        if error.sqlite_error_code() != Some(rusqlite::ErrorCode::DatabaseBusy)
            || started.elapsed() > BUSY_PATIENCE
        {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    if !connection.table_exists(None::<&str>, "solocron_format")? {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute_batch(sql::SCHEMA)?;
        if check_format(&transaction)? == 0 {
            transaction.execute(sql::WRITE_FORMAT, [FORMAT])?;
        }
        transaction.commit()?;
    }
    Ok(connection)
}

fn check_format(connection: &Connection) -> Result<i64, StoreError> {
    let format = connection.prepare_cached(sql::READ_FORMAT)?.query_row([], |row| row.get(0))?;
    if format > i64::from(FORMAT) { Err(StoreError::NewerFormat(format)) } else { Ok(format) }
}

fn read_meta(connection: &Connection, namespace: &str) -> rusqlite::Result<Meta> {
    let mut query = connection.prepare_cached(
        "SELECT stamp, epoch, kept FROM solocron_namespaces WHERE namespace = $1",
    )?;
    let meta = query.query_row([namespace], |row| {
        Ok(Meta { stamp: row.get(0)?, epoch: Epoch { id: row.get(1)?, kept: row.get(2)? } })
    });
    Ok(meta.optional()?.unwrap_or_default())
}

fn write_meta(connection: &Connection, namespace: &str, meta: Meta) -> rusqlite::Result<()> {
    let statement = "INSERT OR REPLACE INTO solocron_namespaces (namespace, stamp, epoch, kept) VALUES ($1, $2, $3, $4)";
    execute(connection, statement, params![namespace, meta.stamp, meta.epoch.id, meta.epoch.kept])
}

fn apply(
    connection: &Connection,
    namespace: &str,
    change: &Change,
    stamp: Stamp,
) -> rusqlite::Result<()> {
    let key = change.key.as_bytes();
    match &change.write {
        Write::Nothing => {}
        Write::Put(body) => execute(
            connection,
            "INSERT INTO solocron_records VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO UPDATE
             SET version = $3, announced = coalesce($4, announced), body = $5",
            params![namespace, key, stamp, change.announce.then_some(stamp), &body[..]],
        )?,
        Write::Delete => execute(
            connection,
            "DELETE FROM solocron_records WHERE namespace = $1 AND key = $2",
            params![namespace, key],
        )?,
    }
    change.notes.iter().try_for_each(|(key, body)| match (key.as_bytes(), body.is_empty()) {
        (key, true) => execute(
            connection,
            "DELETE FROM solocron_notes WHERE namespace = $1 AND key = $2",
            params![namespace, key],
        ),
        (key, false) => execute(
            connection,
            "INSERT OR REPLACE INTO solocron_notes VALUES ($1, $2, $3)",
            params![namespace, key, body],
        ),
    })
}

fn execute(connection: &Connection, statement: &str, params: impl Params) -> rusqlite::Result<()> {
    connection.prepare_cached(statement)?.execute(params).map(drop)
}

fn rows(
    connection: &Connection,
    query: &str,
    params: impl Params,
) -> rusqlite::Result<Vec<(Key, Row)>> {
    let read = |row: &rusqlite::Row| {
        let key = String::from_utf8_lossy(row.get_ref(0)?.as_bytes()?).into();
        Ok((key, Row { version: row.get(1)?, body: row.get::<_, Vec<u8>>(2)?.into() }))
    };
    connection.prepare_cached(query)?.query_map(params, read)?.collect()
}
