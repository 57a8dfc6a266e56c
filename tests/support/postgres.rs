//! PostgreSQL, and PgBouncer in front of it.

use super::{Process, folder, free_port, until, write_certificates};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use std::os::unix::process::CommandExt;
use std::process::Command;
use tempfile::TempDir;

/// Neither server runs as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub port: u16,
    pub process: Process,
    pub folder: TempDir,
}

fn unprivileged(program: &str, folder: &TempDir) -> Command {
    // Debian keeps the server's programs off the PATH.
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = versions
        .map(|version| version.path().join("bin").join(program))
        .filter(|path| path.exists())
        .max();
    let mut command = Command::new(path.unwrap_or(program.into()));
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder.path()).env("LC_ALL", "C");
    command
}

fn launch(folder: &TempDir, port: u16) -> Process {
    let mut command = unprivileged("postgres", folder);
    command.args([
        "-D",
        "data",
        "-p",
        &port.to_string(),
        "-h",
        "127.0.0.1",
        "-k",
        "",
        "-c",
        "shared_buffers=32MB",
    ]);
    Process::start(&mut command, &folder.path().join("postgres.log"))
}

impl Postgres {
    pub fn start() -> Postgres {
        Postgres::prepared(|_| {})
    }

    /// Takes only TLS connections with a client certificate, for which the files are in `folder`.
    pub fn with_tls() -> Postgres {
        Postgres::prepared(|folder| {
            write_certificates(folder.path());
            let (data, key) = (folder.path().join("data"), folder.path().join("data/server.key"));
            std::fs::copy(folder.path().join("key.pem"), &key).unwrap();
            std::os::unix::fs::chown(&key, geteuid().is_root().then_some(NOBODY), None).unwrap();
            let settings = "ssl=on\nssl_cert_file='../cert.pem'\nssl_ca_file='../ca.pem'\n";
            std::fs::write(data.join("postgresql.auto.conf"), settings).unwrap();
            std::fs::write(data.join("pg_hba.conf"), "hostssl all all 127.0.0.1/32 cert\n")
                .unwrap();
        })
    }

    fn prepared(prepare: impl FnOnce(&TempDir)) -> Postgres {
        let (port, folder) = (free_port(), folder());
        let made = unprivileged("initdb", &folder)
            .args(["-D", "data", "-U", "solocron", "-A", "trust", "-E", "UTF8", "-N"])
            .output();
        let made = made.expect("initdb; tests/run installs it");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        prepare(&folder);
        let mut postgres = Postgres { port, process: launch(&folder, port), folder };
        postgres.await_answer();
        postgres
    }

    fn await_answer(&mut self) {
        until("postgres to answer", || {
            // It refuses to start while the processes of a killed one are still on their way out.
            if self.process.0.try_wait().unwrap().is_some() {
                self.process = launch(&self.folder, self.port);
            }
            unprivileged("pg_isready", &self.folder)
                .args(["-q", "-h", "127.0.0.1", "-p", &self.port.to_string()])
                .status()
                .unwrap()
                .success()
        });
    }

    pub fn url(&self) -> String {
        Postgres::url_at(self.port)
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://solocron@127.0.0.1:{port}/postgres")
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        let answer = Command::new("psql").args([&self.url(), "-XAtc", sql]).output().unwrap();
        assert!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr));
        String::from_utf8_lossy(&answer.stdout).trim().into()
    }

    /// `kill -9` of every one of its processes, then crash recovery.
    pub fn crash_and_restart(&mut self) {
        self.process.signal(Signal::STOP);
        for child in self.process.children() {
            let _ = kill_process(Pid::from_raw(child).unwrap(), Signal::KILL);
        }
        self.process.kill();
        self.await_answer();
    }

    /// A pooler in transaction mode with two server connections, and its port.
    pub fn pgbouncer(&self) -> (Process, u16) {
        let port = free_port();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=solocron\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n",
            self.port
        );
        std::fs::write(self.folder.path().join("pgbouncer.ini"), settings).unwrap();
        let pooler = Process::start(
            unprivileged("pgbouncer", &self.folder).arg("pgbouncer.ini"),
            &self.folder.path().join("pgbouncer.log"),
        );
        until("pgbouncer to listen", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        (pooler, port)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which unlike SIGKILL frees its shared memory.
        if self.process.0.try_wait().unwrap().is_none() {
            self.process.signal(Signal::QUIT);
            let _ = self.process.0.wait();
        }
    }
}
