//! The report: facts by section, then what to change.
//!
//! Each fact has a key for the JSON, which stays the same between releases, and a label for people.

use std::fmt::{self, Display};

use serde::Serialize;
use serde_json::{Value, json};

use crate::output::Output;

#[derive(Default)]
pub(crate) struct Findings {
    facts: String,
    fields: Value,
    /// The key of the section that is being written.
    section: &'static str,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Problem {
    problem: String,
    remedy: String,
    fatal: bool,
}

impl Findings {
    pub(crate) fn section(&mut self, key: &'static str, title: impl Display) {
        self.section = key;
        self.facts += &format!("{}{title}\n", if self.facts.is_empty() { "" } else { "\n" });
    }

    /// Adds to the text only.
    pub(crate) fn line(&mut self, label: &str, text: impl Display) {
        self.facts += &format!("  {label:24}{text}\n");
    }

    /// Adds to the JSON only.
    pub(crate) fn field(&mut self, key: &str, value: impl Into<Value>) {
        self.fields[self.section][key] = value.into();
    }

    /// A fact that is either "yes", or "no" with the reason.
    pub(crate) fn ability(&mut self, key: &str, label: &str, outcome: Result<(), impl Display>) {
        let reason = outcome.err().map(|reason| reason.to_string());
        self.line(label, reason.as_ref().map_or("yes".into(), |reason| format!("no: {reason}")));
        self.field(key, json!({ "available": reason.is_none(), "reason": reason }));
    }

    /// Something that costs speed or room.
    pub(crate) fn problem(&mut self, what: impl Display, remedy: impl Display) {
        let (problem, remedy) = (what.to_string(), remedy.to_string());
        self.problems.push(Problem { problem, remedy, fatal: false });
    }

    /// Something that stops a program from working.
    pub(crate) fn fatal(&mut self, what: impl Display, remedy: impl Display) {
        let (problem, remedy) = (what.to_string(), remedy.to_string());
        self.problems.push(Problem { problem, remedy, fatal: true });
    }

    pub(crate) fn into_output(self) -> Output {
        let (text, failed) = (self.to_string(), self.problems.iter().any(|it| it.fatal));
        let mut fields = self.fields;
        fields["version"] = env!("CARGO_PKG_VERSION").into();
        fields["usable"] = (!failed).into();
        fields["problems"] = json!(self.problems);
        Output { text, fields, failed }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = if self.problems.is_empty() { "Nothing to change." } else { "What to change" };
        writeln!(f, "{}\n{title}", self.facts)?;
        self.problems.iter().try_for_each(|it| writeln!(f, "  - {}\n    {}", it.problem, it.remedy))
    }
}
