//! Takes io_uring away, as Docker's default profile does.

use std::env::consts::ARCH;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::Result;

/// From now on the kernel refuses io_uring to this thread, and to every program that it starts.
pub(crate) fn refuse_io_uring() -> Result {
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    let rules = calls.map(|call| (call, Vec::new())).into();
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
        .map_err(|error| format!("can't refuse io_uring with a seccomp filter: {error}").into())
}
