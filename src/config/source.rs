//! Files as text, places in them, and errors that point at those places.
//!
//! No error quotes a line, since any line may hold a password.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub const LARGEST_FILE: u64 = 64 << 20;
const MOST_SHOWN: usize = 20;

#[derive(Debug)]
pub struct Source {
    pub path: PathBuf,
    /// What relative paths in the file count from.
    pub folder: PathBuf,
    /// Without a byte order mark, and with plain line feeds.
    pub text: String,
}

/// A byte offset in a file. What was set in code has none.
#[derive(Clone, Debug, Default)]
pub struct Place(Option<(Arc<Source>, usize)>);

#[derive(Clone, Debug)]
pub struct Problem {
    pub place: Place,
    pub message: String,
}

/// All that is wrong with a job list, one problem to a line, each as `file:line:column: cause`.
#[derive(Clone)]
pub struct ConfigError(pub(crate) Vec<Problem>);

impl Source {
    pub fn read(path: &Path) -> Result<Arc<Source>, Problem> {
        let problem = |cause: String| {
            Place::default().problem(format!("cannot read {}: {cause}", path.display()))
        };
        let too_large =
            || problem(format!("it is larger than the limit of {} MiB", LARGEST_FILE >> 20));
        let file = std::fs::File::open(path).map_err(|error| problem(error.to_string()))?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > LARGEST_FILE) {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| problem(error.to_string()))?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(too_large());
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
            problem(format!("line {line} is not UTF-8; save the file as UTF-8"))
        })?;
        let source = Source::new(path, &text);
        match source.text.find('\0') {
            Some(offset) => {
                Err(source.at(offset).problem("the file holds a NUL byte; save it as UTF-8"))
            }
            None => Ok(source),
        }
    }

    pub fn new(path: &Path, text: &str) -> Arc<Source> {
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let folder = absolute.parent().map(Path::to_owned).unwrap_or_default();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Arc::new(Source { path: path.into(), folder, text })
    }

    pub fn at(self: &Arc<Self>, offset: usize) -> Place {
        Place(Some((self.clone(), offset)))
    }
}

/// `path` itself, or the files in that folder that are not hidden, by name.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>, Problem> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries =
        std::fs::read_dir(path).and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let entries = entries.map_err(|error| {
        Place::default().problem(format!("cannot read {}: {error}", path.display()))
    })?;
    let visible =
        entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files: Vec<PathBuf> =
        visible.map(|entry| entry.path()).filter(|path| !path.is_dir()).collect();
    files.sort();
    Ok(files)
}

impl Place {
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem { place: self.clone(), message: message.into() }
    }

    pub fn folder(&self) -> PathBuf {
        self.0.as_ref().map_or_else(
            || std::env::current_dir().unwrap_or_default(),
            |(source, _)| source.folder.clone(),
        )
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some((source, offset)) = &self.0 else { return f.write_str("the program's code") };
        let before = &source.text[..source.text.floor_char_boundary(*offset)];
        let line = 1 + memchr::memchr_iter(b'\n', before.as_bytes()).count();
        let column = 1 + before.chars().rev().take_while(|&c| c != '\n').count();
        write!(f, "{}:{line}:{column}", source.path.display())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.place.0.is_some() {
            write!(f, "{}: ", self.place)?;
        }
        f.write_str(&self.message)
    }
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> ConfigError {
        Place::default().problem(message).into()
    }

    /// More are not looked for.
    pub(crate) fn is_full(problems: &[Problem]) -> bool {
        problems.len() > MOST_SHOWN
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lines: Vec<String> =
            self.0.iter().take(MOST_SHOWN).map(Problem::to_string).collect();
        // A mistake in `[defaults]` is met once for each job.
        lines.dedup();
        lines.extend(ConfigError::is_full(&self.0).then(|| "and perhaps more".into()));
        f.write_str(&lines.join("\n"))
    }
}

/// As `Display`, since this is what `main` prints when it returns an error.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}

impl From<Problem> for ConfigError {
    fn from(problem: Problem) -> ConfigError {
        ConfigError(vec![problem])
    }
}

/// "; did you mean …?", if one of `known` is close to `word`.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let word = word.to_lowercase();
    let likeness = |known: &str| strsim::jaro_winkler(&known.to_lowercase(), &word);
    let nearest = known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (likeness(nearest) > 0.8).then(|| format!("; did you mean `{nearest}`?"))
}
