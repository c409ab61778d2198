//! Suite `tiers`: the store's moves beside the raw speed of the link that they cross.

mod checkpoint;
mod moves;
mod rig;

use std::{cell::RefCell, rc::Rc};

use tiered_storage::Tier;

use crate::{
    Result,
    harness::{Case, Comparison, Settings, Side, Unit, compare},
    raw::{Access, DirectIo, Direction, Link},
};
use checkpoint::ColdLoad;
use moves::{Load, Offload};

pub(crate) fn cases() -> Vec<Case> {
    let link = Rc::new(RefCell::new(None));
    let across = |name, direction| {
        let link = Rc::clone(&link);
        Case::new(name, move |settings| host_link(settings, &mut link.borrow_mut(), direction))
    };
    vec![
        across("host-to-device", Direction::Up),
        across("device-to-host", Direction::Down),
        Case::new("file-to-device", |s| spill(s, Load::new(s, Tier::File)?, Access::Read)),
        Case::new("device-to-file", |s| spill(s, Offload::new(s, Tier::File)?, Access::Write)),
        Case::new("checkpoint-to-device", checkpoint),
    ]
}

fn host_link(
    settings: &Settings,
    link: &mut Option<Link>,
    direction: Direction,
) -> Result<Comparison> {
    let Settings { device, size, quick, .. } = settings;
    let link = match link {
        Some(link) => link,
        None => {
            // On the host backend, each side's "device" is RAM too.
            rig::need_ram(size.saturating_mul(if device.is_host() { 4 } else { 3 }))?;
            link.insert(Link::new(device.backend_name(), *size)?)
        }
    };
    let mut ours: Box<dyn Side> = match direction {
        Direction::Up => Box::new(Load::new(settings, Tier::Host)?),
        Direction::Down => Box::new(Offload::new(settings, Tier::Host)?),
    };
    let mut peer = link.best(direction)?;
    compare(*quick, Unit::GB_PER_SECOND, &mut *ours, peer.name(), &mut peer)
}

fn spill(settings: &Settings, mut ours: impl Side, access: Access) -> Result<Comparison> {
    let mut peer = DirectIo::scratch(&settings.dir, settings.size, access, settings.quick)?;
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}

fn checkpoint(settings: &Settings) -> Result<Comparison> {
    let mut ours = ColdLoad::new(settings)?;
    let mut peer = DirectIo::reading(ours.file(), settings.quick)?;
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, peer.name(), &mut peer)
}
