//! What is kept of an attempt's output: its start and its end.

use super::Stamp;
use serde::{Deserialize, Serialize};

const HEAD: usize = 8 * 1024;
const TAIL: usize = 24 * 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// The attempt's fencing token.
    pub token: Stamp,
    head: String,
    /// How many bytes between `head` and `tail` are gone.
    cut: u64,
    tail: String,
}

impl Output {
    pub fn push_line(&mut self, line: &str) {
        let fits_head = self.tail.is_empty() && self.head.len() < HEAD;
        let part = if fits_head { &mut self.head } else { &mut self.tail };
        part.extend([line, "\n"]);
        // Trimming at twice the size keeps the cost for each line constant.
        if self.tail.len() > 2 * TAIL {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let excess = self.tail.len().saturating_sub(TAIL);
        let line_end = self.tail.as_bytes()[excess..].iter().position(|&byte| byte == b'\n');
        if let Some(end) =
            line_end.map(|at| excess + at + 1).filter(|&end| excess > 0 && end < self.tail.len())
        {
            self.tail.drain(..end);
            self.cut += end as u64;
        }
    }

    pub fn snapshot(&mut self, token: Stamp) -> Output {
        self.trim();
        Output { token, ..self.clone() }
    }

    /// The size of all that was printed, cut or not.
    pub fn size(&self) -> u64 {
        self.head.len() as u64 + self.cut + self.tail.len() as u64
    }

    /// What was printed after an earlier [`Output::size`], with a mark where some is missing.
    pub fn text_from(&self, offset: u64) -> String {
        let from = |text: &'_ str, start: u64| {
            text.get(offset.saturating_sub(start) as usize..).unwrap_or_default().to_owned()
        };
        let tail_start = self.head.len() as u64 + self.cut;
        let missing = tail_start.saturating_sub(offset).min(self.cut);
        let mark =
            if missing > 0 { format!("[solocron: {missing} bytes cut]\n") } else { String::new() };
        from(&self.head, 0) + &mark + &from(&self.tail, tail_start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_keeps_both_ends_and_marks_the_cut() {
        let mut output = Output::default();
        (0..100_000).for_each(|number| output.push_line(&format!("zeile ü {number}")));
        let before = output.size();
        output.push_line("last");
        let kept = output.snapshot(1);
        let text = kept.text_from(0);
        assert!(text.starts_with("zeile ü 0\n") && text.ends_with("zeile ü 99999\nlast\n"));
        assert!(text.contains(" bytes cut]\nzeile") && text.len() < HEAD + TAIL + 100);
        assert_eq!(kept.text_from(before), "last\n");
    }
}
