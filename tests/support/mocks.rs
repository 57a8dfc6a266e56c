//! An HTTP server and an SMTP server that note what they get, and an HTTP client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Mock {
    pub port: u16,
    received: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    fn serve(
        talk: impl Fn(TcpStream, &Mutex<Vec<String>>) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Mock {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Mock { port: listener.local_addr().unwrap().port(), received: Arc::default() };
        let shared = Arc::new((talk, mock.received.clone()));
        std::thread::spawn(move || {
            for (stream, shared) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                std::thread::spawn(move || shared.0(stream, &shared.1));
            }
        });
        mock
    }

    /// `answer` gets the request and how many came before it. It returns a status line with any
    /// headers and a body, "hang up", or "hang".
    pub fn http(answer: impl Fn(&str, usize) -> String + Send + Sync + 'static) -> Mock {
        Mock::serve(move |mut stream, received| {
            let (mut reader, mut request) = (BufReader::new(stream.try_clone()?), String::new());
            while !request.ends_with("\r\n\r\n") && reader.read_line(&mut request)? > 0 {}
            let length =
                header(&request, "content-length").map_or(0, |length| length.parse().unwrap());
            reader.by_ref().take(length).read_to_string(&mut request)?;
            let count = received.lock().unwrap().len();
            received.lock().unwrap().push(request.clone());
            match &*answer(&request, count) {
                "hang up" => Ok(()),
                "hang" => {
                    let _ = reader.read_to_end(&mut Vec::new());
                    received.lock().unwrap().push("closed".into());
                    Ok(())
                }
                answer => {
                    let (head, body) = answer.split_once("\n\n").unwrap_or((answer, ""));
                    write!(
                        stream,
                        "HTTP/1.1 {}\r\ncontent-length: {}\r\n\r\n{body}",
                        head.replace('\n', "\r\n"),
                        body.len()
                    )
                }
            }
        })
    }

    /// Notes each message with its envelope.
    pub fn smtp() -> Mock {
        Mock::serve(|mut stream, received| {
            let (mut message, mut in_data) = (String::new(), false);
            stream.write_all(b"220 ready\r\n")?;
            for line in BufReader::new(stream.try_clone()?).lines() {
                let line = line?;
                message.extend([&line, "\n"]);
                if line == "DATA" {
                    in_data = true;
                    stream.write_all(b"354 go on\r\n")?;
                } else if line == "." || !in_data {
                    std::mem::take(&mut in_data)
                        .then(|| received.lock().unwrap().push(std::mem::take(&mut message)));
                    stream.write_all(b"250 ok\r\n")?;
                }
            }
            Ok(())
        })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn received(&self) -> Vec<String> {
        self.received.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn await_received(&self, count: usize) -> Vec<String> {
        super::eventually(&format!("{count} requests"), || {
            Some(self.received()).filter(|received| received.len() >= count)
        })
    }
}

pub fn header<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message
        .lines()
        .filter_map(|line| line.split_once(": "))
        .find(|(found, _)| found.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

pub fn body(message: &str) -> &str {
    message.split_once("\r\n\r\n").map_or("", |(_, body)| body)
}

/// Sends `target`, as `GET /path`, and returns the status and the whole response.
pub fn request(address: &str, target: &str, headers: &[&str], body: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let message = format!(
        "{target} HTTP/1.1\r\nhost: {address}\r\ncontent-length: {}\r\n{headers}\r\n{body}",
        body.len()
    );
    let mut response = String::new();
    let _ = (stream.write_all(message.as_bytes()), stream.read_to_string(&mut response));
    (response[9..12].parse().unwrap(), response)
}

/// The value of the series that is written exactly so.
pub fn metric(address: &str, series: &str) -> f64 {
    let (_, text) = request(address, "GET /metrics", &[], "");
    text.lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or_else(|| panic!("no {series} in {text}"))
}
