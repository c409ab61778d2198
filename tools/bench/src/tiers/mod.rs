//! Suite `tiers`: the store's moves beside the raw speed of the link that they cross.

mod cache;
mod checkpoint;
mod code;
mod contents;
mod derived;
mod kv_pages;
mod layers;
mod million;
mod moves;
mod one_by_one;
mod rig;
mod rows;
mod small_pages;
mod tenfold;

use std::{cell::RefCell, rc::Rc};

use tiered_storage::Tier;

use crate::{
    Result,
    harness::{Case, Comparison, Settings, Side, Unit, compare},
    pattern::Pattern,
    raw::{
        Access, DirectIo,
        Direction::{Down, Up},
        Link, Work,
    },
};
use checkpoint::{Cached, OpenAndLoad};
use derived::{Cut, DeriveAndLoad};
use kv_pages::KvPages;
use layers::{LAYERS, Scan, Swap, Wake, layer_len};
pub(crate) use million::print_cost_of_buffers;
use moves::{Load, Offload, Save};
use rows::RowMisses;
use small_pages::{PAGES, SmallPages};

pub(crate) fn cases() -> Vec<Case> {
    let link = SharedLink::default();
    let [up, down] = [Up, Down].map(|way| move |s: &Settings| Work::in_a_row(way, 1, s.size));
    let mut cases = vec![
        link.case("host-to-device", |s| Load::new(s, Tier::Host, Pattern::new()), up),
        link.case("device-to-host", |s| Offload::new(s, Tier::Host, Pattern::new()), down),
        link.case("coded-to-device", |s| Load::new(s, Tier::Host, Pattern::weights()), up),
        link.case("coded-to-host", |s| Offload::new(s, Tier::Host, Pattern::weights()), down),
        link.case("swap-both-ways", Swap::new, |s| Work::both_ways(LAYERS / 2 * layer_len(s))),
        link.case("wake-stable", Wake::new, |s| Work::in_a_row(Up, 1, LAYERS * layer_len(s))),
        link.case("cyclic-scan", Scan::new, |s| Work::in_a_row(Up, LAYERS, layer_len(s))),
    ];
    cases.extend([4096, 32768].map(|len| {
        let name = format!("small-pages/{len}");
        link.case(name, move |s| SmallPages::new(s, len), move |_| Work::scattered(PAGES, len))
    }));
    cases.extend([
        link.case("kv-pages", KvPages::new, |s| {
            Work::out_and_back(kv_pages::pieces(s), kv_pages::PIECE_LEN)
        }),
        link.case("row-misses", RowMisses::new, |s| Work::in_a_row(Up, rows::calls(s), rows::CALL)),
        link.case("cached-to-device", |s| OpenAndLoad::new(s, Cached::All), up),
        link.case("cache-from-host", cache::FromHost::new, up),
        link.case("fast-file-to-device", Load::from_ram, up),
        Case::new("file-to-device", |s| from_spill(s, Pattern::new())),
        Case::new("coded-file-to-device", |s| from_spill(s, Pattern::weights())),
        Case::new("device-to-file", |s| {
            spill(s, Offload::new(s, Tier::File, Pattern::new())?, Access::Write)
        }),
        Case::new("checkpoint-to-device", checkpoint),
        Case::new("save", |s| until_durable(s, Save::new(s)?)),
        Case::new("cache-from-disk", |s| spill(s, cache::FromDisk::new(s)?, Access::Read)),
        Case::new("cache-to-disk", |s| until_durable(s, cache::ToDisk::new(s)?)),
        Case::new("cache-tenfold", cache::tenfold),
        Case::new("coded-size", moves::stored_size),
    ]);
    for (name, cut) in [("experts", Cut::Experts), ("columns", Cut::Columns)] {
        let cached = move |s: &Settings| DeriveAndLoad::new(s, cut, Cached::All);
        cases.push(Case::new(format!("derived/{name}"), move |s| derived(s, cut)));
        cases.push(link.case(format!("derived/cached-{name}"), cached, up));
    }
    cases.extend(code::cases());
    cases.extend(one_by_one::cases());
    cases.extend(million::cases());
    cases.extend(tenfold::cases());
    cases
}

/// The peers' memory. It is made by the first case that needs it, and goes with the last.
#[derive(Default, Clone)]
struct SharedLink(Rc<RefCell<Option<Link>>>);

impl SharedLink {
    /// A case whose peer is raw copies between host and device.
    fn case<S: Side>(
        &self,
        name: impl Into<String>,
        ours: impl FnOnce(&Settings) -> Result<S> + 'static,
        theirs: impl FnOnce(&Settings) -> Work + 'static,
    ) -> Case {
        let shared = self.clone();
        Case::new(name, move |settings| {
            let (device, work) = (&settings.device, theirs(settings));
            let (mut slot, len) = (shared.0.borrow_mut(), work.extent());
            let link = match slot.take().filter(|link| link.len() >= len) {
                Some(link) => link,
                None => {
                    // On the host backend, each side's "device" is RAM too.
                    rig::need_ram(len.saturating_mul(if device.is_host() { 4 } else { 3 }))?;
                    Link::new(device.backend_name(), len)?
                }
            };
            let (link, mut ours) = (slot.insert(link), ours(settings)?);
            let mut peer = link.best(work)?;
            compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
        })
    }
}

fn from_spill(settings: &Settings, pattern: Pattern) -> Result<Comparison> {
    spill(settings, Load::new(settings, Tier::File, pattern)?, Access::Read)
}

fn spill(settings: &Settings, mut ours: impl Side, access: Access) -> Result<Comparison> {
    let mut peer = DirectIo::scratch(&settings.dir, settings.size, access, settings.quick)?;
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}

fn until_durable(settings: &Settings, mut ours: impl Side) -> Result<Comparison> {
    let mut peer =
        DirectIo::scratch(&settings.dir, settings.size, Access::Write, settings.quick)?.durable();
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}

fn derived(settings: &Settings, cut: Cut) -> Result<Comparison> {
    let mut ours = DeriveAndLoad::new(settings, cut, Cached::Nothing)?;
    let mut peer = DirectIo::reading(ours.file(), settings.quick)?;
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}

fn checkpoint(settings: &Settings) -> Result<Comparison> {
    let mut ours = OpenAndLoad::new(settings, Cached::Nothing)?;
    let mut peer = DirectIo::reading(ours.file(), settings.quick)?;
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}
