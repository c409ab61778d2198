//! Promises of the API that no signature shows.

use std::fmt::Debug;

use device_backend::*;

fn shareable<T: Send + Sync + Debug>() {}

#[test]
fn public_types_can_be_shared_and_printed() {
    shareable::<Device>();
    shareable::<Stream>();
    shareable::<Event>();
    shareable::<DeviceMemory>();
    shareable::<PinnedMemory>();
    shareable::<Registered<Vec<u8>>>();
    shareable::<Registration>();
    shareable::<Reservation>();
    shareable::<DirectFile>();
    shareable::<Exported>();
    shareable::<Imported>();
    shareable::<IpcHandle>();
    shareable::<Communicator>();
    shareable::<CommunicatorId>();
    shareable::<Completer<()>>();
    shareable::<Error>();
    shareable::<Failed<DeviceMemory>>();
    shareable::<ParseSizeError>();
}

#[test]
fn a_pending_handle_is_a_future_that_needs_no_pinning() {
    fn awaitable<T: Future + Unpin + Send + Sync + Debug>() {}
    awaitable::<Pending<std::marker::PhantomPinned>>();
    awaitable::<Transfer<(PinnedMemory, DeviceMemory)>>();
}

#[test]
fn a_failed_transfer_passes_through_the_question_mark() {
    fn converts<T: Into<Error>>() {}
    converts::<Failed<()>>();
}

#[test]
fn boxed_buffers_of_any_type_can_be_transferred() -> Result<()> {
    let device = Device::host();
    let (stream, mut host) = (device.stream()?, device.pinned(3)?);
    host.copy_from_slice(b"box");
    let host: Box<dyn HostBufferMut + Send> = Box::new(host);
    let memory: Box<dyn DeviceBufferMut + Send> = Box::new(device.alloc(3)?);
    let (_, memory) = stream.upload(host, memory).wait()?;
    let (_, host) = stream.download(memory, Box::new(device.pinned(3)?)).wait()?;
    assert_eq!(&host[..], b"box");
    Ok(())
}
