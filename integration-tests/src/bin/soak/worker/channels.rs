//! Each rank sends a buffer of its store to the next, which answers from host memory.

use device_backend::Stream;
use fastrand::Rng;
use local_coll::{DType, Group, Receiver, Sender, TensorSpec};

use super::{blocks::Blocks, buffers::Buffers, contents::Contents, faults::cause};
use crate::{Result, options::Assignment};

pub(super) struct Ends {
    sender: Sender,
    receiver: Receiver,
    sends_first: bool,
}

impl Ends {
    pub(super) fn new(group: &Group, assignment: &Assignment, key: &str) -> Result<Self> {
        Ok(Self {
            sender: group.sender(key, assignment.next())?,
            receiver: group.receiver(key, assignment.previous())?,
            sends_first: assignment.rank.is_multiple_of(2),
        })
    }

    pub(super) fn pass(
        &self,
        buffers: &mut Buffers,
        blocks: &Blocks,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let spec = |contents: Contents| TensorSpec::new(DType::U8, &[contents.len]);
        let (lease, ours) = buffers.lease(stream, is_faulty, rng)?;
        let is_blocking = rng.bool();
        let send = || -> Result {
            self.sender.send(&TensorSpec::new(DType::U64, &[2])?, &ours.to_words())?;
            if is_blocking {
                return Ok(self.sender.send_device(&spec(ours)?, &lease, stream)?);
            }
            self.sender.send_device_async(&spec(ours)?, lease, stream).wait().map_err(cause)?;
            Ok(())
        };
        let mut take = || -> Result<Contents> {
            let mut words = [0; 2];
            self.receiver.recv_into(&mut words)?;
            let theirs = Contents::from_words(words)?;
            receive(&self.receiver, theirs, blocks, stream, rng).map(|()| theirs)
        };
        // Large sends wait for their receivers, so not all ranks can start with one.
        let theirs = match self.sends_first {
            true => send().and_then(|()| take()),
            false => take().and_then(|theirs| send().map(|()| theirs)),
        }?;

        let answer = |contents: Contents| Contents { seed: !contents.seed, ..contents };
        let answering = self.receiver.reverse().send_async(&spec(theirs)?, answer(theirs).bytes());
        receive(&self.sender.reverse(), answer(ours), blocks, stream, rng)?;
        answering.wait().map_err(cause)?;
        Ok(())
    }
}

fn receive(
    from: &Receiver,
    contents: Contents,
    blocks: &Blocks,
    stream: &Stream,
    rng: &mut Rng,
) -> Result {
    if rng.u32(..3) == 0 {
        return contents.verify("a message", &from.recv()?.1);
    }
    let mut block = blocks.alloc(contents.len, stream)?;
    from.recv_device(&mut block, stream)?;
    contents.verify_on("a message on the device", &block, stream)
}
