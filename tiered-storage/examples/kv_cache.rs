//! A server's prefix cache: each turn of a conversation loads the pages that it has had before, computes
//! the rest, and finds all of them again after a restart.

use std::error::Error;

use tiered_storage::{Cache, Device, DeviceMemory, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One page's keys, or its values, in one layer.
const PIECE: usize = 4 << 10;
const PAGE: usize = 64 * PIECE;

/// Stands for the pieces that a page has in the server's own tensors.
fn slot(stream: &Stream, byte: u8) -> Result<Vec<DeviceMemory>> {
    let mut memory = stream.device().alloc(PAGE)?;
    stream.write(&mut memory, &vec![byte; PAGE])?;
    Ok(memory.split(PIECE)?)
}

/// Gives how many of the prompt's pages the cache had. A page's key is the whole prompt up to its end.
async fn serve(cache: &Cache, stream: &Stream, prompt: &[u8]) -> Result<usize> {
    let keys: Vec<_> = (1..=prompt.len()).map(|end| &prompt[..end]).collect();
    let found = cache.hold(&keys);
    let (old, new) = keys.split_at(found.len());

    let empty = old.iter().map(|_| slot(stream, 0)).collect::<Result<_>>()?;
    for (pieces, &expected) in cache.load(old, empty, stream).await?.iter().zip(prompt) {
        let mut bytes = [0u8; PIECE];
        stream.read(&pieces[63], &mut bytes)?;
        assert_eq!(bytes, [expected; PIECE]);
    }

    let computed = prompt[old.len()..].iter().map(|&byte| slot(stream, byte));
    cache.put(new, computed.collect::<Result<_>>()?, stream).await?;
    cache.touch(&keys);
    Ok(old.len())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (device, directory) = (Device::auto()?, tempfile::tempdir()?);
    let stream = device.stream()?;
    for run in ["first run", "after a restart"] {
        let cache = Cache::builder(&device, directory.path())
            .disk_budget(256 << 20)
            .host_budget(16 << 20)
            .namespace("example model, bf16")
            .open()?;
        for prompt in ["Hello", "Hello, how are you?", "Hello, who are you?"] {
            let found = serve(&cache, &stream, prompt.as_bytes()).await?;
            println!("{run}: {found} of {} pages were cached", prompt.len());
        }
        cache.flush().await?;
    }
    Ok(())
}
