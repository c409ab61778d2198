//! Shows what a cache's directory holds, verifies it and clears it.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use device_backend::{ByteSize, Device};
use serde_json::{Value, json};
use tiered_storage::{Cache, Contents};

use crate::{Result, output::Output};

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

pub(crate) fn run(Options { dir, action, namespace }: Options) -> Result<Output> {
    if namespace.is_some() && action != Action::Clear {
        return Err("--namespace is only for `clear` (see --help)".into());
    }
    let cache = Cache::builder(&Device::host(), dir).open()?;
    match action {
        Action::Show => show(&cache),
        Action::Verify => verify(&cache),
        Action::Clear => clear(&cache, namespace.as_deref()),
    }
}

fn show(cache: &Cache) -> Result<Output> {
    let mut contents = cache.contents()?;
    contents.namespaces.retain(|it| it.pages > 0);
    contents.namespaces.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Output { text: describe(&contents), fields: fields(&contents), failed: false })
}

fn fields(contents: &Contents) -> Value {
    let namespaces = contents.namespaces.iter().map(|it| {
        json!({
            "name": it.name,
            "pages": it.pages,
            "plain_bytes": it.bytes,
            "stored_bytes": it.stored_bytes,
        })
    });
    json!({
        "disk_budget_bytes": contents.disk_budget,
        "disk_used_bytes": contents.disk_used,
        "directories": Value::from_iter(contents.directories.iter().map(|it| it.to_string_lossy())),
        "namespaces": Value::from_iter(namespaces),
    })
}

fn describe(contents: &Contents) -> String {
    let (used, budget) = (ByteSize(contents.disk_used), ByteSize(contents.disk_budget));
    let mut lines = vec![format!("Disk       {used} of {budget}")];
    lines.extend(contents.directories.iter().map(|it| format!("Directory  {}", it.display())));
    lines.push(String::new());
    lines.push(match contents.namespaces.is_empty() {
        true => "The cache holds no pages.".into(),
        false => format!("{:>10}  {:>10}  {:>10}  Namespace", "Pages", "Size", "Stored"),
    });
    lines.extend(contents.namespaces.iter().map(|it| {
        let [size, stored] = [it.bytes, it.stored_bytes].map(|bytes| ByteSize(bytes).to_string());
        // Quotes show the empty name, and escapes keep a name from steering the terminal.
        format!("{:>10}  {size:>10}  {stored:>10}  {:?}", it.pages, it.name)
    }));
    lines.join("\n") + "\n"
}

fn verify(cache: &Cache) -> Result<Output> {
    let verified = cache.verify()?;
    cache.flush().wait()?;
    let checked = pages(verified.pages);
    Ok(Output {
        text: match verified.damaged {
            0 => format!("Verified {checked}, and found no damage.\n"),
            damaged => format!("Verified {checked}, and dropped {damaged} damaged.\n"),
        },
        fields: json!({ "verified_pages": verified.pages, "damaged_pages": verified.damaged }),
        failed: verified.damaged > 0,
    })
}

fn clear(cache: &Cache, namespace: Option<&str>) -> Result<Output> {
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
    let text = format!("Dropped {}.\n", pages(count));
    Ok(Output { text, fields: json!({ "dropped_pages": count }), failed: false })
}

fn pages(count: u64) -> String {
    format!("{count} page{}", if count == 1 { "" } else { "s" })
}
