//! What the demo prints.

use std::{
    fmt::{self, Display, Formatter},
    path::Path,
    time::Duration,
};

use device_backend::{ByteSize, Device};
use serde_json::{Value, json};
use tiered_storage::Checkpoint;

use super::{
    figures::{Bytes, Figures},
    shares,
};

/// In the order of the figures.
const TIERS: [&str; 3] = ["file", "host", "device"];

/// The outcome of a run whose verification has succeeded.
pub(crate) struct Report<'a> {
    pub(crate) device: Device,
    /// The checkpoint that the user named, or `None` for a generated one.
    pub(crate) source: Option<&'a Path>,
    pub(crate) model: &'a Checkpoint,
    pub(crate) ranks: usize,
    pub(crate) figures: Figures,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (size, count) = (ByteSize(self.model.total_bytes()), self.model.len());
        section(f, "Device", [self.device.description()])?;
        let source = self.source.map_or("a generated Llama".into(), Path::to_string_lossy);
        section(f, "Model", [format!("{size} in {count} tensors, from {source}")])?;
        section(f, "Budgets", [self.budgets()])?;
        writeln!(f)?;
        for (number, time) in (1..).zip(&self.figures.passes) {
            let (seconds, speed) = (time.as_secs_f64(), self.bytes_per_second(time) / 1e9);
            section(f, &format!("Pass {number}"), [format!("{seconds:.3} s  {speed:6.2} GB/s")])?;
        }
        writeln!(f)?;
        let route = |(from, to, bytes)| plain_and_stored(&format!("{from} -> {to}"), bytes);
        section(f, "Moved", self.routes().map(route))?;
        section(f, "Held", self.held())?;
        if self.ranks > 1 {
            let ipc = self.tensors_through_ipc();
            let line = format!("{size} by key, each rank to the next; {ipc} tensors through IPC");
            section(f, "Handed on", [line])?;
        }
        section(f, if self.ranks > 1 { "Rank peak" } else { "Peak" }, self.peaks())?;
        section(f, "Fallbacks", &self.figures.fallbacks)?;
        section(f, "Verified", [format!("all {count} tensors on the device match the checkpoint")])
    }
}

impl Report<'_> {
    /// The report for `--json`.
    pub(crate) fn fields(&self) -> Value {
        let Figures { budgets: [_, host, device], peaks, held, ring, before, after, .. } =
            self.figures;
        let passes = self.figures.passes.iter().map(|time| {
            json!({ "seconds": time.as_secs_f64(), "bytes_per_second": self.bytes_per_second(time) })
        });
        let moved = self.routes().map(|(from, to, Bytes { plain, stored })| {
            json!({ "from": from, "to": to, "plain_bytes": plain, "stored_bytes": stored })
        });
        let held = held.map(|it| json!({ "plain_bytes": it.plain, "stored_bytes": it.stored }));
        json!({
            "backend": self.device.backend_name(),
            "device": self.device.description(),
            "model": {
                "path": self.source.map(Path::to_string_lossy),
                "bytes": self.model.total_bytes(),
                "tensors": self.model.len(),
            },
            "ranks": self.ranks,
            "budget_bytes": { "device": device, "host": host },
            "passes": Value::from_iter(passes),
            "moved": Value::from_iter(moved),
            "held": Value::from_iter(TIERS.into_iter().zip(held)),
            "peak_bytes": Value::from_iter(TIERS.into_iter().zip(peaks)),
            "ring_bytes": ring,
            "peak_rss_bytes": after.peak_rss,
            "gpu_bytes": self.gpu_bytes(),
            "gpu_bytes_before": before.gpu,
            "tensors_through_ipc": self.tensors_through_ipc(),
            "fallbacks": self.figures.fallbacks,
        })
    }

    fn bytes_per_second(&self, pass: &Duration) -> f64 {
        self.model.total_bytes() as f64 / pass.as_secs_f64()
    }

    fn tensors_through_ipc(&self) -> u64 {
        self.figures.ipc_messages / 2
    }

    /// How much the GPU's memory in use has grown, by the driver's count.
    fn gpu_bytes(&self) -> Option<u64> {
        Some(self.figures.after.gpu?.saturating_sub(self.figures.before.gpu?))
    }

    fn budgets(&self) -> String {
        let ([_, host, device], ranks) = (self.figures.budgets, self.ranks);
        let share = if shares::most_bytes(self.model, ranks) <= device {
            "the whole model fits on the device".into()
        } else {
            let all = (device + host) as f64 * ranks as f64;
            format!("together {:.0}% of the model", all / self.model.total_bytes() as f64 * 100.0)
        };
        let each = if ranks > 1 { format!(" for each of {ranks} ranks") } else { String::new() };
        format!("device {}, host {}{each}: {share}", ByteSize(device), ByteSize(host))
    }

    /// The source, the target and the bytes of each route that was used.
    fn routes(&self) -> impl Iterator<Item = (&'static str, &'static str, Bytes)> {
        let all = TIERS.into_iter().zip(self.figures.moved).flat_map(|(from, moved)| {
            TIERS.into_iter().zip(moved).map(move |(to, bytes)| (from, to, bytes))
        });
        all.filter(|(_, _, bytes)| bytes.plain > 0)
    }

    /// The device's copies are always plain.
    fn held(&self) -> impl Iterator<Item = String> {
        let [in_file, on_host, _] = self.figures.held;
        let tiers = [("on the host", on_host), ("spilled", in_file)].into_iter();
        tiers
            .filter(|(_, bytes)| bytes.plain > 0)
            .map(|(what, bytes)| plain_and_stored(what, bytes))
    }

    fn peaks(&self) -> Vec<String> {
        let line =
            |what: &str, bytes, note: String| format!("{what:<15}{:>11}{note}", ByteSize(bytes));
        let Figures { budgets: [_, host, device], peaks, ring, before, after, .. } = self.figures;
        let [in_file, on_host, on_device] = peaks;
        let mut lines = vec![
            line("device tier", on_device, format!(" of {}", ByteSize(device))),
            line("host tier", on_host, format!(" of {}", ByteSize(host))),
        ];
        if in_file > 0 {
            lines.push(line("spill file", in_file, String::new()));
        }
        let channels = if self.ranks > 1 { ", and the channels" } else { "" };
        if let Some(rss) = after.peak_rss {
            // The host backend's device memory is the process's own.
            let budgeted = ByteSize(host + if self.device.is_host() { device } else { 0 });
            let note =
                format!(", for {budgeted} of budget and a {} ring{channels}", ByteSize(ring));
            lines.push(line("process RSS", rss, note));
        }
        if let (Some(before), Some(taken)) = (before.gpu, self.gpu_bytes()) {
            let (budgeted, earlier) = (ByteSize(device * self.ranks as u64), ByteSize(before));
            let whose = if self.ranks > 1 { " in all ranks" } else { "" };
            let note =
                format!("{whose}, for {budgeted} of budget{channels}; {earlier} was in use before");
            lines.push(line("GPU, by driver", taken, note));
        }
        lines
    }
}

fn plain_and_stored(what: &str, Bytes { plain, stored }: Bytes) -> String {
    let share = stored as f64 / plain as f64 * 100.0;
    format!(
        "{what:<15}{:>11} plain, {:>10} stored ({share:.0}%)",
        ByteSize(plain),
        ByteSize(stored)
    )
}

/// Prints lines beside a label, or `none`.
fn section(
    f: &mut Formatter<'_>,
    label: &str,
    lines: impl IntoIterator<Item: Display>,
) -> fmt::Result {
    let mut lines = lines.into_iter();
    let first = lines.next().map_or_else(|| "none".into(), |line| line.to_string());
    writeln!(f, "{label:<10} {first}")?;
    lines.try_for_each(|line| writeln!(f, "{:<10} {line}", ""))
}
