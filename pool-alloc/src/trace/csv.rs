//! A trace as text.

use std::fmt;
use std::str::FromStr;

use super::{Lifetime, Trace};
use crate::{Error, Result};

const COLUMNS: [&str; 3] = ["start", "end", "bytes"];

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", COLUMNS.join(","))?;
        self.lifetimes.iter().try_for_each(|it| writeln!(f, "{},{},{}", it.start, it.end, it.bytes))
    }
}

/// Takes the table as a spreadsheet may have saved it: with a byte order mark, any line ending,
/// semicolons or tabs, quotes, blank lines, and its columns in any order among others.
impl FromStr for Trace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')));
        let mut rows = lines
            .filter(|(_, line)| line.contains(|c: char| !c.is_whitespace() && !",;\"".contains(c)));
        let (line, header) = rows.next().unwrap_or((1, ""));
        let separator = [',', ';', '\t'].into_iter().find(|&it| header.contains(it)).unwrap_or(',');
        let names: Vec<_> = cells(header, separator).collect();
        let mut places = [0; 3];
        for (place, column) in places.iter_mut().zip(COLUMNS) {
            let reason = format!(
                "the header must name the columns start, end and bytes, and lacks {column}"
            );
            *place = names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(column))
                .ok_or(Error::Trace { line, reason })?;
        }

        let lifetime = |(line, row): (usize, &str)| {
            let (cells, refuse) =
                (cells(row, separator).collect::<Vec<_>>(), |reason| Error::Trace { line, reason });
            if cells.len() > names.len() && cells[names.len()..].iter().any(|cell| !cell.is_empty())
            {
                return Err(refuse(format!(
                    "it has {} cells, and the header {}",
                    cells.len(),
                    names.len()
                )));
            }
            let number = |column: usize| {
                let cell = cells.get(places[column]).copied().unwrap_or_default();
                cell.parse::<u64>().map_err(|_| {
                    refuse(format!("{} is {cell:?}, not a whole number", COLUMNS[column]))
                })
            };
            match (number(0)?, number(1)?, number(2)?) {
                (start, end, bytes) if start < end => Ok(Lifetime { start, end, bytes }),
                (start, end, _) => {
                    Err(refuse(format!("the end, {end}, isn't after the start, {start}")))
                }
            }
        };
        Ok(Self { lifetimes: rows.map(lifetime).collect::<Result<_>>()? })
    }
}

fn cells(row: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let ends_a_cell = move |c| {
        is_quoted ^= c == '"';
        c == separator && !is_quoted
    };
    row.split(ends_a_cell).map(|cell| cell.trim().trim_matches('"').trim())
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
