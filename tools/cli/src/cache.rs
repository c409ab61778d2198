//! Shows what a cache's directory holds, verifies it and clears it.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, ValueEnum};
use device_backend::{ByteSize, Device};
use tiered_storage::{Cache, Contents};

use crate::Result;

/// Shows what a cache's directory holds, verifies it or clears it.
///
/// Other processes may use the cache meanwhile. The exit status is 1 if `verify` has found damage.
#[derive(Args)]
pub(crate) struct Options {
    /// The cache's directory
    dir: PathBuf,

    /// What to do
    #[arg(value_enum, default_value_t = Action::Show)]
    action: Action,

    /// With `clear`, drop only the pages of this namespace
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    /// List the budget, the directories and the namespaces
    Show,
    /// Read every page, and drop those that fail their checksum
    Verify,
    /// Drop every page
    Clear,
}

pub(crate) fn run(Options { dir, action, namespace }: Options) -> Result<ExitCode> {
    if namespace.is_some() && action != Action::Clear {
        return Err("--namespace is only for `clear` (see --help)".into());
    }
    let cache = Cache::builder(&Device::host(), dir).open()?;
    let (report, status) = match action {
        Action::Show => (describe(&cache.contents()?), ExitCode::SUCCESS),
        Action::Verify => verify(&cache)?,
        Action::Clear => (clear(&cache, namespace.as_deref())?, ExitCode::SUCCESS),
    };
    match writeln!(io::stdout(), "{report}") {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(status),
    }
}

fn describe(contents: &Contents) -> String {
    let (used, budget) = (ByteSize(contents.disk_used), ByteSize(contents.disk_budget));
    let mut lines = vec![format!("Disk       {used} of {budget}")];
    lines.extend(contents.directories.iter().map(|it| format!("Directory  {}", it.display())));
    lines.push(String::new());
    let mut namespaces: Vec<_> = contents.namespaces.iter().filter(|it| it.pages > 0).collect();
    namespaces.sort_by_key(|it| &it.name);
    lines.push(match namespaces.is_empty() {
        true => "The cache holds no pages.".into(),
        false => format!("{:>10}  {:>10}  {:>10}  Namespace", "Pages", "Size", "Stored"),
    });
    lines.extend(namespaces.into_iter().map(|it| {
        let [size, stored] = [it.bytes, it.stored_bytes].map(|bytes| ByteSize(bytes).to_string());
        // Quotes show the empty name, and escapes keep a name from steering the terminal.
        format!("{:>10}  {size:>10}  {stored:>10}  {:?}", it.pages, it.name)
    }));
    lines.join("\n")
}

fn verify(cache: &Cache) -> Result<(String, ExitCode)> {
    let verified = cache.verify()?;
    cache.flush().wait()?;
    let checked = pages(verified.pages);
    Ok(match verified.damaged {
        0 => (format!("Verified {checked}, and found no damage."), ExitCode::SUCCESS),
        damaged => {
            (format!("Verified {checked}, and dropped {damaged} damaged."), ExitCode::FAILURE)
        }
    })
}

fn clear(cache: &Cache, namespace: Option<&str>) -> Result<String> {
    let all = cache.contents()?.namespaces;
    let chosen = all.iter().filter(|it| namespace.is_none_or(|name| name == it.name));
    let count = chosen.map(|it| it.pages).sum();
    match namespace {
        Some(name) if count == 0 => {
            return Err(format!("the cache has no pages in the namespace {name:?}").into());
        }
        Some(name) => cache.in_namespace(name)?.clear().wait()?,
        None => cache.clear_all().wait()?,
    }
    cache.flush().wait()?;
    Ok(format!("Dropped {}.", pages(count)))
}

fn pages(count: u64) -> String {
    format!("{count} page{}", if count == 1 { "" } else { "s" })
}
