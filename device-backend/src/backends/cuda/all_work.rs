//! Marking all the work of a context.

use std::ptr;

use super::{context::Context, cu_event};
use crate::{
    Device, Result,
    backend::{AllWork, RawEvent},
    backends::vendor::{InLibrary, checked},
};

// SAFETY: the driver's promise. After a wait for the context, each of its events has passed.
unsafe impl AllWork for Context {
    unsafe fn record_all(&self, event: RawEvent) -> Result<()> {
        let mut status = 0;
        // SAFETY: the event is alive and of this context, and the pointer is to a local.
        self.enter(|d| unsafe {
            // This fails while a blocking stream captures. Unlike the calls below, it leaves that
            // capture valid.
            checked!(d, cuStreamIsCapturing(ptr::null_mut(), &raw mut status))?;
            match d.cuCtxRecordEvent {
                Some(record) => d.check("cuCtxRecordEvent", record(self.handle, cu_event(event))),
                None => checked!(d, cuCtxSynchronize()),
            }
        })
    }

    fn others_in_use(&self) -> Result<Vec<Device>> {
        let (_inside, driver, mut others) = (InLibrary::enter()?, self.driver, Vec::new());
        for (ordinal, device) in driver.devices()?.into_iter().enumerate() {
            let (mut flags, mut active) = (0, 0);
            // SAFETY: the pointers are to locals.
            unsafe {
                checked!(
                    driver,
                    cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut active)
                )
            }?;
            if active != 0 && device != self.device {
                others.push(Device::cuda(ordinal)?);
            }
        }
        Ok(others)
    }
}
