//! Checks a call's device buffers.

use device_backend::{Address, DeviceBuffer, DeviceBufferMut, Stream};

use super::Call;
use crate::{
    Result,
    error::require,
    memory::region::{Region, Regions, Writable},
};

impl<'a> Regions<'a> {
    pub(crate) fn in_place(
        call: Call,
        stream: &Stream,
        data: &'a mut impl DeviceBufferMut,
    ) -> Result<Self> {
        // SAFETY: the buffer is borrowed exclusively, and may be written.
        let output: Writable<'a> = unsafe { admit(call, stream, "data", data) }?;
        Ok(Self { input: output.readable(), output, is_in_place: true })
    }

    pub(crate) fn apart(
        call: Call,
        stream: &Stream,
        input: &'a impl DeviceBuffer,
        output: &'a mut impl DeviceBufferMut,
    ) -> Result<Self> {
        // SAFETY: only the output is writable, and it is borrowed exclusively.
        let (input, output) = unsafe {
            (admit(call, stream, "input", input)?, admit(call, stream, "output", output)?)
        };
        Ok(Self { input, output, is_in_place: false })
    }
}

/// Checks the buffer that the caller knows as `name`, and has `stream` wait for earlier work on it.
///
/// # Safety
///
/// If the region is writable, the buffer is a [`DeviceBufferMut`] that is borrowed exclusively.
unsafe fn admit<'a, const IS_WRITABLE: bool>(
    call: Call,
    stream: &Stream,
    name: &str,
    buffer: &'a impl DeviceBuffer,
) -> Result<Region<'a, IS_WRITABLE>> {
    let (what, element, ptr, len) = (call.name(), call.element, buffer.ptr(), buffer.len());
    require!(
        buffer.device() == stream.device(),
        "{what}: `{name}` is on {}, and the stream on {}",
        buffer.device().description(),
        stream.device().description()
    );
    require!(
        len.is_multiple_of(element.size),
        "{what}: `{name}` has {len} bytes, which are no whole number of {element}"
    );
    require!(
        !call.reduces() || len == 0 || ptr.addr().is_multiple_of(element.size as u64),
        "{what}: `{name}` is at {ptr:?}, which isn't aligned for {element}"
    );
    buffer.order_on(stream)?;
    // SAFETY: the buffer's traits vouch for the range. The engine refuses a stream of another
    // device than the group's.
    Ok(unsafe { Region::from_raw(Address::Device(ptr), len) })
}
