//! Shared blocks and segments, which each rank makes and the next one reads.

use std::time::Duration;

use device_backend::Device;
use fastrand::Rng;
use local_coll::Group;
use pool_alloc::{BlockHandle, Pool, Resolver, SharedMemory};
use shm_core::Segment;

use super::contents::Contents;
use crate::{Result, options::Assignment, report::Report};

const LONGEST: usize = 256 << 10;

pub(super) struct Sharing {
    device: Device,
    pool: Pool<SharedMemory>,
    resolver: Resolver,
}

impl Sharing {
    pub(super) fn new(device: &Device, assignment: &Assignment) -> Result<Self> {
        Report::Made(segment_name(assignment, assignment.rank)).send();
        Ok(Self { device: device.clone(), pool: new_pool(device)?, resolver: Resolver::new() })
    }

    pub(super) fn replace_pool(&mut self) -> Result {
        new_pool(&self.device).map(|pool| self.pool = pool)
    }

    pub(super) fn exchange(
        &self,
        group: &mut Group,
        assignment: &Assignment,
        rng: &mut Rng,
    ) -> Result {
        let (ours, from) = (Contents::random(LONGEST, rng), assignment.previous());
        let block = self.pool.alloc(ours.len)?;
        block.write(0, &ours.bytes())?;
        // A successor takes the name of a rank that was killed.
        let segment = Segment::builder(ours.len).name(segment_name(assignment, assignment.rank));
        let segment = if rng.bool() { segment.expect_peers(1) } else { segment }.create()?;
        segment.write(0, &ours.bytes())?;
        let _mapped = segment.register(&self.device)?;

        let mut words = vec![ours.to_words(); assignment.size];
        group.all_gather(&mut words)?;
        let handle = block.export()?.to_bytes();
        let (mut handles, len) = (handle.repeat(assignment.size), handle.len());
        group.all_gather(&mut handles)?;
        let handle = BlockHandle::from_bytes(&handles[from * len..][..len])?;
        let theirs = Contents::from_words(words[from])?;
        let found = self.read(handle, &segment_name(assignment, from), theirs.len);

        // Only this shows that the owner has kept both for as long as they were read.
        group.barrier()?;
        let [in_block, in_segment] = found?;
        theirs.verify("a peer's block", &in_block)?;
        theirs.verify("a peer's segment", &in_segment)
    }

    fn read(&self, handle: BlockHandle, name: &str, len: usize) -> Result<[Vec<u8>; 2]> {
        let mut found = [vec![0; len], vec![0; len]];
        self.resolver.resolve(handle)?.read(0, &mut found[0])?;
        Segment::attach(name, Duration::ZERO)?.read(0, &mut found[1])?;
        Ok(found)
    }
}

fn segment_name(assignment: &Assignment, rank: usize) -> String {
    format!("{}-{rank}", assignment.job())
}

fn new_pool(device: &Device) -> Result<Pool<SharedMemory>> {
    let pool = Pool::shared(device).capacity(2 * LONGEST as u64).build()?;
    let block = pool.alloc(1)?;
    let view = Resolver::new().resolve(block.export()?)?;
    let name = view.place().and_then(|(segment, _)| segment.name());
    Report::Made(name.ok_or("a pool's segment has no name")?.into()).send();
    Ok(pool)
}
