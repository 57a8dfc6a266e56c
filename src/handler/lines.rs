//! Splits a job's output into lines of bounded size, with its secrets taken out.

use crate::model::Redactor;

const LONGEST_LINE: usize = 16 * 1024;

pub struct Lines {
    redactor: Redactor,
    line: Vec<u8>,
    /// How much of an overlong line has been dropped, once its start has been given out.
    cut: Option<u64>,
}

impl Lines {
    pub fn new(redactor: Redactor) -> Lines {
        Lines { redactor, line: Vec::new(), cut: None }
    }

    pub fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(&str)) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            self.extend(&bytes[start..end], emit);
            self.end_line(emit);
            start = end + 1;
        }
        self.extend(&bytes[start..], emit);
    }

    /// Gives out a last line that has no line break.
    pub fn flush(&mut self, emit: &mut impl FnMut(&str)) {
        if !self.line.is_empty() || self.cut.is_some() {
            self.end_line(emit);
        }
    }

    fn extend(&mut self, bytes: &[u8], emit: &mut impl FnMut(&str)) {
        if let Some(cut) = &mut self.cut {
            *cut += bytes.len() as u64;
            return;
        }
        self.line.extend_from_slice(bytes);
        // A secret that straddles the limit must be whole when it is looked for.
        let secret = self.redactor.longest();
        if self.line.len() > LONGEST_LINE + secret {
            let text = self.redactor.apply(String::from_utf8_lossy(&self.line));
            let kept =
                text.floor_char_boundary(LONGEST_LINE.min(text.len().saturating_sub(secret)));
            emit(&text[..kept]);
            self.cut = Some(self.line.len().saturating_sub(kept) as u64);
            self.line = Vec::new();
        }
    }

    fn end_line(&mut self, emit: &mut impl FnMut(&str)) {
        match self.cut.take() {
            Some(cut) => emit(&format!("[solocron: {cut} bytes cut from the line above]")),
            None => emit(
                self.redactor.apply(String::from_utf8_lossy(&self.line)).trim_end_matches('\r'),
            ),
        }
        self.line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(chunks: &[&[u8]]) -> Vec<String> {
        let mut redactor = Redactor::default();
        redactor.add("hunter22");
        let (mut lines, mut found) = (Lines::new(redactor), Vec::new());
        let mut emit = |line: &str| found.push(line.to_owned());
        chunks.iter().for_each(|chunk| lines.feed(chunk, &mut emit));
        lines.flush(&mut emit);
        found
    }

    #[test]
    fn lines_and_secrets_are_whole_across_reads() {
        assert_eq!(split(&[b"a hun", b"ter22\r\n\n\xff", b"b"]), ["a [secret]", "", "\u{fffd}b"]);
    }

    #[test]
    fn a_cut_never_shows_the_start_of_a_secret() {
        let filler = vec![b'x'; LONGEST_LINE - 4];
        let found = split(&[&filler, b"hunt", b"er22", &filler, b"\nnext"]);
        assert!(found[0].ends_with("x[sec") && found[0].len() == LONGEST_LINE);
        assert_eq!(found[1..], ["[solocron: 16384 bytes cut from the line above]", "next"]);
    }
}
