//! A trace as text.

use std::fmt;
use std::io::Read;
use std::mem;
use std::str::FromStr;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{Lifetime, Trace};
use crate::{Error, Result};

const COLUMNS: [&str; 3] = ["start", "end", "bytes"];
const SEPARATORS: [u8; 3] = *b",;\t";
const MOST_TITLE_ROWS: usize = 20;

/// A row that is added after the text, to detect a quote that is never closed. Such a quote swallows
/// all later rows, this one included, and the reader reports no error.
const END: &str = "end of the trace";

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", COLUMNS.join(","))?;
        self.lifetimes.iter().try_for_each(|it| writeln!(f, "{},{},{}", it.start, it.end, it.bytes))
    }
}

/// Takes the table as a spreadsheet may have saved it: with a byte order mark, any line ending,
/// semicolons or tabs, quotes, blank lines, a title above it, and its columns in any order among others.
impl FromStr for Trace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The reader takes a byte order mark with nothing behind it for the end of its input.
        let text = text.trim_start_matches('\u{feff}');
        let refuse = |row: &StringRecord, reason| Error::Trace { line: line_of(row, text), reason };
        // The header is the row that names the most columns, and settles the separator.
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let first_rows = rows(text, separator).take(MOST_TITLE_ROWS + 1);
            first_rows.enumerate().map(move |(index, row)| (separator, index, row))
        });
        let (separator, index, header) = candidates
            .min_by_key(|(.., row)| COLUMNS.iter().filter(|it| find(row, it).is_none()).count())
            .expect("every text has an end row");
        let mut indices = [0; 3];
        for (index, column) in indices.iter_mut().zip(COLUMNS) {
            let reason = format!(
                "the header must name the columns start, end and bytes, and lacks {column}"
            );
            *index = find(&header, column).ok_or_else(|| refuse(&header, reason))?;
        }

        let (mut rows, mut lifetimes) = (rows(text, separator).skip(index + 1), Vec::new());
        let mut last = rows.next().unwrap_or_else(|| header.clone());
        for next in rows {
            let row = mem::replace(&mut last, next);
            lifetimes.push(lifetime(&row, header.len(), indices).map_err(|why| refuse(&row, why))?);
        }
        if last != [END][..] {
            return Err(refuse(&last, "a quote is never closed".into()));
        }
        Ok(Self { lifetimes })
    }
}

/// The rows that aren't blank, and then one of [`END`] alone.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes().chain(&b"\n"[..]).chain(END.as_bytes()))
        .into_records()
        .map(|row| row.expect("text in memory can be read, and is UTF-8"))
        .filter(|row| row.iter().any(|cell| !cell.is_empty()))
}

/// A space before a quote, as people type it, makes the quotes part of the cell.
fn unquoted(cell: &str) -> &str {
    cell.trim_matches('"')
}

fn find(header: &StringRecord, column: &str) -> Option<usize> {
    header.iter().position(|name| unquoted(name).eq_ignore_ascii_case(column))
}

/// `indices` are those of [`COLUMNS`], in a header of `width` cells.
fn lifetime(row: &StringRecord, width: usize, indices: [usize; 3]) -> Result<Lifetime, String> {
    if row.iter().skip(width).any(|cell| !cell.is_empty()) {
        return Err(format!("it has {} cells, and the header {width}", row.len()));
    }
    // An exponent is refused, since a spreadsheet that writes one has rounded the number.
    let number = |column: usize| {
        let (name, cell) =
            (COLUMNS[column], unquoted(row.get(indices[column]).unwrap_or_default()));
        let digits = cell.strip_suffix(".0").unwrap_or(cell);
        digits
            .parse()
            .map_err(|_| format!("{name} is {cell:?}, not a whole number in plain digits"))
    };
    match (number(0)?, number(1)?, number(2)?) {
        (start, end, bytes) if start < end => Ok(Lifetime { start, end, bytes }),
        (start, end, _) => Err(format!("the end, {end}, isn't after the start, {start}")),
    }
}

/// The reader's own count leaves out a lone `\r`, and the blank lines just before the row.
fn line_of(row: &StringRecord, text: &str) -> usize {
    let offset = row.position().and_then(|it| usize::try_from(it.byte()).ok());
    let rest = offset.and_then(|offset| text.get(offset..)).unwrap_or_default();
    let before = &text[..text.len() - rest.trim_start_matches(['\r', '\n']).len()];
    1 + before.matches(['\r', '\n']).count() - before.matches("\r\n").count()
}

#[cfg(test)]
mod tests {
    use device_backend::testing::fuzz;

    use super::*;

    #[test]
    fn a_mutated_table_is_refused_or_prints_and_replays() {
        let samples = [
            "start,end,bytes\n0,2,512\n0,4,512\n2,4,1024\n1,3,0\n",
            "\u{feff}\"Bytes\";note;END;start\r\n\"7\";\"a;b\";9;1\r\n;;\r\n4096;;3;2\r\n",
            "start\tend\tbytes\r5\t6\t1",
        ];
        fuzz::text(&samples, |text| {
            let Ok(trace) = text.parse::<Trace>() else { return false };
            assert_eq!(trace.to_string().parse::<Trace>().unwrap(), trace);
            for alignment in [1, 512] {
                if let Ok(capacity) = trace.smallest_pool(alignment) {
                    assert!(capacity >= trace.live_peak(alignment).unwrap());
                }
            }
            true
        });
    }
}
