//! A server's KV cache under tokio: conversations give their slots up between turns, and their
//! pages come back, from host or disk, to whichever slots are free then.

use std::{error::Error, sync::Arc};

use tiered_storage::{Buffer, Device, DeviceMemory, Store, Stream, Tier};
use tokio::sync::{Mutex, mpsc};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LAYERS: usize = 32;
/// One page's keys, or its values, in one layer.
const PIECE: usize = 4 << 10;
const PAGE: usize = 2 * LAYERS * PIECE;
const SLOTS: usize = 8;
const CONVERSATIONS: u8 = 48;
const TURNS: u8 = 3;

/// Where one page lies on the device: 64 pieces, across 32 tensors.
type Slot = Vec<DeviceMemory>;

struct Server {
    store: Store,
    stream: Stream,
    free: Mutex<mpsc::Receiver<Slot>>,
    freed: mpsc::Sender<Slot>,
}

impl Server {
    fn new(device: &Device) -> Result<Self> {
        let mut slots: Vec<_> = (0..SLOTS).map(|_| Slot::new()).collect();
        for _ in 0..LAYERS {
            // A framework's tensor would come in through `DeviceMemory::from_raw`.
            let tensor = device.alloc(2 * SLOTS * PIECE)?;
            for (index, piece) in tensor.split(PIECE)?.into_iter().enumerate() {
                slots[index % SLOTS].push(piece);
            }
        }
        let (freed, free) = mpsc::channel(SLOTS);
        slots.into_iter().try_for_each(|slot| freed.try_send(slot))?;
        // The server owns its tensors, so the store needs no device budget.
        let store =
            Store::builder(device).host_budget(16 * PAGE as u64).spill_dir(std::env::temp_dir());
        Ok(Self { store: store.build()?, stream: device.stream()?, free: free.into(), freed })
    }

    async fn turn(&self, page: &Buffer, before: Option<u8>, after: u8) -> Result<()> {
        let mut slots = vec![self.free.lock().await.recv().await.ok_or("the server has stopped")?];
        if let Some(expected) = before {
            slots = self.store.scatter([page], slots, &self.stream).await?;
            tokio::task::block_in_place(|| self.check(&slots[0], expected))?;
        }
        for piece in &slots[0] {
            // Stands for the attention kernels.
            // SAFETY: the piece is ours, and the gather keeps it until this work has ended.
            unsafe { self.stream.fill_raw(piece.ptr(), after, PIECE) }?;
        }
        // The slot is free as soon as its bytes have left it, whether or not they go on to disk.
        for slot in self.store.gather([page], slots, &self.stream).await? {
            self.freed.send(slot).await?;
        }
        Ok(())
    }

    fn check(&self, slot: &Slot, expected: u8) -> Result<()> {
        let mut bytes = [0; PIECE];
        for piece in slot {
            self.stream.read(piece, &mut bytes)?;
            assert_eq!(bytes, [expected; PIECE]);
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let server = Arc::new(Server::new(&Device::auto()?)?);
    let mut conversations = tokio::task::JoinSet::<Result<()>>::new();
    for number in 0..CONVERSATIONS {
        let server = server.clone();
        conversations.spawn(async move {
            let (page, mut before) = (server.store.buffer(PAGE)?, None);
            for mark in (0..TURNS).map(|turn| number * TURNS + turn) {
                server.turn(&page, before.replace(mark), mark).await?;
            }
            Ok(())
        });
    }
    conversations.join_all().await.into_iter().collect::<Result<()>>()?;

    let stats = server.store.stats();
    let [host, disk] =
        [Tier::Host, Tier::File].map(|tier| stats.moved(tier, Tier::Device) / PAGE as u64);
    println!(
        "{CONVERSATIONS} conversations shared {SLOTS} slots: {host} pages came back from the host, {disk} from disk"
    );
    Ok(())
}
