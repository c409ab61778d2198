//! Which backends have a device, and whether the chosen one works.

use std::{env, path::Path};

use device_backend::{ByteSize, DType, Device, Error, Op, Reduction};
use serde_json::{Value, json};

use super::findings::Findings;

const TRIAL_LEN: usize = 1 << 20;

struct Vendor {
    backend: &'static str,
    open: fn(usize) -> Result<Device, Error>,
    /// It exists while the kernel's driver is loaded.
    sign: &'static str,
    is_built_in: bool,
    /// For a build that has the backend.
    remedy: &'static str,
}

const VENDORS: [Vendor; 2] = [
    Vendor {
        backend: "cuda",
        open: Device::cuda,
        sign: "/proc/driver/nvidia",
        is_built_in: cfg!(feature = "cuda"),
        remedy: "Check CUDA_VISIBLE_DEVICES and that libcuda.so.1 is on the library path; in \
                 Docker, pass --gpus all.",
    },
    Vendor {
        backend: "rocm",
        open: Device::rocm,
        sign: "/dev/kfd",
        is_built_in: cfg!(feature = "rocm"),
        remedy: "Install HIP's runtime, and join the group `render`; in Docker, pass --device \
                 /dev/kfd --device /dev/dri.",
    },
];

impl Vendor {
    /// Adds its GPUs to `devices`. Returns the error that ended the search, if there was one.
    fn examine(&self, findings: &mut Findings, devices: &mut Vec<Value>) -> Option<Error> {
        let Self { backend, open, sign, is_built_in, remedy } = self;
        let mut ordinal = 0;
        let error = loop {
            match open(ordinal) {
                Ok(device) => devices.push(describe(findings, &device, ordinal)),
                Err(Error::NoSuchDevice { .. }) if ordinal > 0 => return None,
                Err(error) => break error,
            }
            ordinal += 1;
        };
        findings.line(backend, &error);
        if Path::new(sign).exists() {
            let remedy = match is_built_in {
                true => remedy.to_string(),
                false => format!(
                    "Install the crate memlane-cli with `cargo install --features {backend}`."
                ),
            };
            findings.problem(format!("{sign} is there, but {error}"), remedy);
        }
        Some(error)
    }
}

pub(crate) fn examine(findings: &mut Findings) {
    findings.section("backends", "Backends");
    let mut devices = vec![describe(findings, &Device::host(), 0)];
    let errors = VENDORS.iter().filter_map(|vendor| {
        vendor.examine(findings, &mut devices).map(|error| (vendor.backend, error.to_string()))
    });
    let errors = Value::from_iter(errors);
    findings.field("errors", errors);
    findings.field("devices", devices);

    let chosen = Device::auto();
    let forced = env::var_os("MEMLANE_BACKEND").is_some_and(|name| !name.is_empty());
    findings.field("chosen", chosen.as_ref().ok().map(Device::backend_name));
    findings.field("forced", forced);
    match chosen {
        Ok(device) => {
            let how = if forced { ", by MEMLANE_BACKEND" } else { "" };
            findings.line("chosen", format!("{}{how}", device.backend_name()));
            abilities(findings, &device);
        }
        Err(error) => {
            findings.line("chosen", "none");
            findings.fatal(error, "To run without a GPU, set MEMLANE_BACKEND=host.");
        }
    }
}

/// Adds the device's line to the text, and returns its object for the JSON.
fn describe(findings: &mut Findings, device: &Device, ordinal: usize) -> Value {
    let (backend, memory) = (device.backend_name(), device.memory_info());
    let label = if device.is_host() { backend.into() } else { format!("{backend} {ordinal}") };
    let room = memory.as_ref().map_or_else(
        |error| error.to_string(),
        |memory| format!("{} free of {}", ByteSize(memory.free), ByteSize(memory.total)),
    );
    let place = device.pci_address().map_or_else(String::new, |address| match device.numa_node() {
        Some(node) => format!("; at {address}, on NUMA node {node}"),
        None => format!("; at {address}, with no NUMA node to prefer"),
    });
    findings.line(&label, format!("{}; {room}{place}", device.description()));
    json!({
        "backend": backend,
        "ordinal": ordinal,
        "description": device.description(),
        "free_bytes": memory.as_ref().ok().map(|it| it.free),
        "total_bytes": memory.as_ref().ok().map(|it| it.total),
        "pci_address": device.pci_address(),
        "numa_node": device.numa_node(),
    })
}

/// Each is tried for real: a driver can load and still refuse the work.
fn abilities(findings: &mut Findings, device: &Device) {
    findings.section("abilities", format!("Abilities of {}", device.backend_name()));
    let trials = [
        (
            "device_memory",
            "device memory",
            device.alloc(TRIAL_LEN).map(drop).map_err(Into::into),
            "Stop the other processes that fill the device or hold it exclusively.",
        ),
        (
            "pinned_memory",
            "pinned memory",
            device.pinned(TRIAL_LEN).map(drop).map_err(Into::into),
            "Free some RAM, or raise the limit on locked memory (ulimit -l).",
        ),
        (
            "async_copies",
            "asynchronous copies",
            round_trip(device),
            "Look for the driver's messages in dmesg.",
        ),
    ];
    for (key, name, outcome, remedy) in trials {
        if let Err(error) = &outcome {
            findings.fatal(format!("{name}: {error}"), remedy);
        }
        findings.ability(key, name, outcome);
    }
    let mapped = device.reserve(1).and_then(|addresses| addresses.map(0..addresses.len()));
    if let Err(error) = &mapped {
        findings
            .problem(format!("buffers can't have stable addresses: {error}"), "Update the driver.");
    }
    findings.ability("virtual_memory", "virtual memory", mapped.map_err(reason));
    let exported = device.alloc_exported(TRIAL_LEN).map(drop).map_err(reason);
    findings.ability("export_to_processes", "export to processes", exported);
    kernels(findings, device);
    collective_library(findings, device);
}

/// The line names the ability already.
fn reason(error: Error) -> String {
    match error {
        Error::Unsupported { reason, .. } => reason,
        other => other.to_string(),
    }
}

/// Each kernel, with what it costs to be without it.
fn kernels(findings: &mut Findings, device: &Device) {
    let remedy = match device.backend_name() {
        "rocm" => "Install ROCm's hipRTC and comgr, in the version of its runtime.",
        _ => "Update the driver.",
    };
    let all = device.check_kernels().map_err(reason);
    let tried = |outcome: Result<(), Error>| outcome.map_err(reason);
    let reduced = sum(device).map_err(|error| match error.downcast() {
        Ok(error) => reason(*error),
        Err(other) => other.to_string(),
    });
    let outcomes = [
        (
            "gather_scatter_kernel",
            "gather and scatter",
            all.clone(),
            "copies and the CPU do the work of every kernel",
        ),
        ("reduce_kernel", "reduce kernel", reduced, "collectives can't reduce on the device"),
        (
            "fingerprint_kernel",
            "fingerprint kernel",
            tried(device.check_fingerprint_kernel()),
            "fingerprints pass through the host",
        ),
        (
            "coding_kernels",
            "coding kernels",
            tried(device.coder().map(drop)),
            "host and disk copies stay plain",
        ),
    ];
    for (at, (key, name, outcome, cost)) in outcomes.into_iter().enumerate() {
        // Without the first there are none, which is one problem.
        if let (Err(error), true) = (&outcome, at == 0 || all.is_ok()) {
            findings.problem(format!("{cost}: {error}"), remedy);
        }
        findings.ability(key, name, outcome);
    }
}

fn collective_library(findings: &mut Findings, device: &Device) {
    let outcome = device.communicator_id().map(drop);
    // No vendor has one for the host backend, so there is nothing to change.
    if let (Err(error), false) = (&outcome, device.is_host()) {
        let remedy = match error {
            Error::Unsupported { reason, .. } => reason,
            _ => "Run with NCCL_DEBUG=WARN for the cause, and check NCCL_SOCKET_IFNAME.",
        };
        findings
            .problem("device memory can't reach other hosts, which one host doesn't need", remedy);
    }
    findings.ability("collective_library", "collective library", outcome.map_err(reason));
}

fn sum(device: &Device) -> Result<(), Box<dyn std::error::Error>> {
    let stream = device.stream()?;
    let (mut memory, result) = (device.alloc(TRIAL_LEN)?, device.alloc(TRIAL_LEN)?);
    let (mut sent, mut returned) = (vec![0; TRIAL_LEN], vec![0; TRIAL_LEN]);
    fastrand::fill(&mut sent);
    stream.write(&mut memory, &sent)?;
    let (dst, sources) = (result.ptr(), &[memory.ptr(); 2]);
    let reduction = Reduction::new(dst, sources, TRIAL_LEN, DType::U8, Op::Sum);
    // SAFETY: both allocations have that many bytes, and outlive the wait.
    unsafe { stream.reduce_raw(reduction) }?;
    stream.synchronize()?;
    stream.read(&result, &mut returned)?;
    let is_right = sent.iter().zip(returned).all(|(byte, sum)| byte.wrapping_mul(2) == sum);
    if is_right { Ok(()) } else { Err("a sum came back wrong".into()) }
}

fn round_trip(device: &Device) -> Result<(), Box<dyn std::error::Error>> {
    let stream = device.stream()?;
    let mut sent = device.pinned(TRIAL_LEN)?;
    fastrand::fill(&mut sent);
    let (sent, on_device) = stream.upload(sent, device.alloc(TRIAL_LEN)?).wait()?;
    let (_, returned) = stream.download(on_device, device.pinned(TRIAL_LEN)?).wait()?;
    if *sent == *returned { Ok(()) } else { Err("the bytes came back changed".into()) }
}
