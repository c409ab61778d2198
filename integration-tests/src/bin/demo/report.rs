//! What the demo prints.

use std::{
    fmt::{self, Display, Formatter},
    time::Duration,
};

use device_backend::{ByteSize, Device};
use tiered_storage::{Checkpoint, Stats, Tier};

use crate::footprint::Footprint;

const TIERS: [(Tier, &str); 3] =
    [(Tier::File, "file"), (Tier::Host, "host"), (Tier::Device, "device")];

/// The outcome of a run whose verification has succeeded.
pub(crate) struct Report<'a> {
    pub(crate) device: Device,
    pub(crate) name: String,
    pub(crate) model: &'a Checkpoint,
    pub(crate) passes: Vec<Duration>,
    /// After the timed passes.
    pub(crate) timed: Stats,
    /// After the verification too.
    pub(crate) overall: Stats,
    /// Before the store was built.
    pub(crate) before: Footprint,
    pub(crate) after: Footprint,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (size, count) = (ByteSize(self.model.total_bytes()), self.model.len());
        section(f, "Device", [self.device.description()])?;
        section(f, "Model", [format!("{size} in {count} tensors, from {}", self.name)])?;
        section(f, "Budgets", [self.budgets()])?;
        writeln!(f)?;
        for (number, time) in (1..).zip(&self.passes) {
            let seconds = time.as_secs_f64();
            let speed = size.0 as f64 / seconds / 1e9;
            section(f, &format!("Pass {number}"), [format!("{seconds:.3} s  {speed:6.2} GB/s")])?;
        }
        writeln!(f)?;
        section(f, "Moved", self.routes())?;
        section(f, "Peak", self.peaks())?;
        section(f, "Fallbacks", self.overall.fallbacks())?;
        section(f, "Verified", [format!("all {count} tensors on the device match the checkpoint")])
    }
}

impl Report<'_> {
    fn budget(&self, tier: Tier) -> u64 {
        self.overall.budget(tier)
    }

    fn budgets(&self) -> String {
        let (device, host) = (self.budget(Tier::Device), self.budget(Tier::Host));
        let share = match self.model.total_bytes() {
            size if size <= device => "the whole model fits on the device".into(),
            size => format!(
                "together {:.0}% of the model",
                (device + host) as f64 / size as f64 * 100.0
            ),
        };
        format!("device {}, host {}: {share}", ByteSize(device), ByteSize(host))
    }

    fn routes(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (from, source) in TIERS {
            for (to, target) in TIERS {
                let bytes = self.timed.moved(from, to);
                if bytes > 0 {
                    lines.push(format!(
                        "{:<15}{:>11}",
                        format!("{source} -> {target}"),
                        ByteSize(bytes)
                    ));
                }
            }
        }
        lines
    }

    fn peaks(&self) -> Vec<String> {
        let line =
            |what: &str, bytes, note: String| format!("{what:<15}{:>11}{note}", ByteSize(bytes));
        let (device, host) = (self.budget(Tier::Device), self.budget(Tier::Host));
        let mut lines = vec![
            line(
                "device tier",
                self.overall.peak(Tier::Device),
                format!(" of {}", ByteSize(device)),
            ),
            line("host tier", self.overall.peak(Tier::Host), format!(" of {}", ByteSize(host))),
        ];
        if self.overall.peak(Tier::File) > 0 {
            lines.push(line("spill file", self.overall.peak(Tier::File), String::new()));
        }
        if let Some(rss) = self.after.peak_rss {
            // The host backend's device memory is the process's own.
            let budgeted = ByteSize(host + if self.device.is_host() { device } else { 0 });
            let ring = ByteSize(self.overall.ring_bytes());
            lines.push(line(
                "process RSS",
                rss,
                format!(", for {budgeted} of budget and a {ring} ring"),
            ));
        }
        if let (Some(before), Some(after)) = (self.before.gpu, self.after.gpu) {
            let note = format!(
                ", for {} of budget; {} was in use before",
                ByteSize(device),
                ByteSize(before)
            );
            lines.push(line("GPU, by driver", after.saturating_sub(before), note));
        }
        lines
    }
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
