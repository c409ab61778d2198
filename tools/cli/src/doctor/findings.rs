//! The report: facts by section, then what to change.

use std::fmt::{self, Display};

#[derive(Default)]
pub(crate) struct Findings {
    facts: String,
    /// Each problem, and its remedy.
    problems: Vec<(String, String)>,
    is_fatal: bool,
}

impl Findings {
    pub(crate) fn section(&mut self, title: impl Display) {
        self.facts += &format!("{}{title}\n", if self.facts.is_empty() { "" } else { "\n" });
    }

    pub(crate) fn fact(&mut self, name: &str, value: impl Display) {
        self.facts += &format!("  {name:24}{value}\n");
    }

    /// A fact that is either "yes", or "no" with the reason.
    pub(crate) fn ability(&mut self, name: &str, outcome: Result<(), impl Display>) {
        self.fact(name, outcome.map_or_else(|reason| format!("no: {reason}"), |()| "yes".into()));
    }

    /// Something that costs speed or room.
    pub(crate) fn problem(&mut self, what: impl Display, remedy: impl Display) {
        self.problems.push((what.to_string(), remedy.to_string()));
    }

    /// Something that stops a program from working.
    pub(crate) fn fatal(&mut self, what: impl Display, remedy: impl Display) {
        self.is_fatal = true;
        self.problem(what, remedy);
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.is_fatal
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = if self.problems.is_empty() { "Nothing to change." } else { "What to change" };
        writeln!(f, "{}\n{title}", self.facts)?;
        self.problems.iter().try_for_each(|(what, remedy)| writeln!(f, "  - {what}\n    {remedy}"))
    }
}
