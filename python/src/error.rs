//! Turns the crates' errors into the exceptions of `memlane/_errors.py`, with their numbers.

use device_backend::{Error as DeviceError, Failed};
use local_coll::Error as GroupError;
use pyo3::{prelude::*, types::PyDict};
use tiered_storage::Error as StoreError;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Whatever can go wrong. It needs no GIL until it becomes an exception.
#[derive(Debug)]
pub(crate) enum Failure {
    Device(DeviceError),
    Store(Box<StoreError>),
    Group(Box<GroupError>),
    Python(PyErr),
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    DeviceError::Invalid(message.into()).into()
}

impl Failure {
    pub(crate) fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Self::Device(error) => Self::Device(error.clone()),
            Self::Store(error) => Self::Store(error.clone()),
            Self::Group(error) => Self::Group(error.clone()),
            Self::Python(error) => Self::Python(error.clone_ref(py)),
        }
    }
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Store(error.into())
    }
}

impl From<GroupError> for Failure {
    fn from(error: GroupError) -> Self {
        Self::Group(error.into())
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl<T, E: Into<Self>> From<Failed<T, E>> for Failure {
    fn from(failed: Failed<T, E>) -> Self {
        failed.into_parts().0.into()
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| {
            let fields = PyDict::new(py);
            let (class, message) = match failure {
                Failure::Device(error) => (of_device(&error, &fields)?, error.to_string()),
                Failure::Store(error) => (of_store(&error, &fields)?, error.to_string()),
                Failure::Group(error) => (of_group(&error, &fields)?, error.to_string()),
                Failure::Python(error) => return Ok(error),
            };
            let class = py.import("memlane._errors")?.getattr(class)?;
            Ok(Self::from_value(class.call((message,), Some(&fields))?))
        })
        .unwrap_or_else(|error| error)
    }
}

/// Enters an error's kind and fields, and gives its class.
macro_rules! class {
    ($class:ident, $kind:ident, $fields:ident $(, $name:ident $(= $value:expr)?)*) => {{
        $fields.set_item("kind", stringify!($kind))?;
        $($(let $name = $value;)? $fields.set_item(stringify!($name), $name)?;)*
        stringify!($class)
    }};
}

fn of_device(error: &DeviceError, it: &Bound<'_, PyDict>) -> PyResult<&'static str> {
    use DeviceError::*;
    Ok(match error {
        Unavailable { backend, .. } => class!(UnsupportedError, Unavailable, it, backend),
        NoSuchDevice { ordinal, count, .. } => {
            class!(InvalidError, NoSuchDevice, it, ordinal, count)
        }
        Unsupported { ability, .. } => class!(UnsupportedError, Unsupported, it, ability),
        OutOfMemory { asked, free, .. } => class!(NoRoomError, OutOfMemory, it, asked, free),
        LengthMismatch { from, to, .. } => {
            class!(InvalidError, LengthMismatch, it, source = from, destination = to)
        }
        Invalid(_) => class!(InvalidError, Invalid, it),
        Driver { call, code, .. } => class!(Error, Driver, it, call, code),
        Timeout { waited, .. } => {
            class!(DeadlineError, Timeout, it, waited = waited.as_secs_f64())
        }
        Aborted => class!(PeerError, Aborted, it),
        Damaged => class!(DataError, Damaged, it),
        Changed => class!(DataError, Changed, it),
        _ => class!(Error, Other, it),
    })
}

fn of_store(error: &StoreError, it: &Bound<'_, PyDict>) -> PyResult<&'static str> {
    use StoreError::*;
    Ok(match error {
        Device(error) => of_device(error, it)?,
        TooLarge { tier, asked, budget, .. } => {
            class!(NoRoomError, TooLarge, it, tier = tier.to_string(), asked, budget)
        }
        NoRoom { tier, asked, budget, held, waited, .. } => {
            let (tier, waited) = (tier.to_string(), waited.as_secs_f64());
            class!(NoRoomError, NoRoom, it, tier, asked, budget, held, waited)
        }
        NoSpillDir { asked, .. } => class!(NoRoomError, NoSpillDir, it, asked),
        DiskFull { path, asked, free, .. } => class!(NoRoomError, DiskFull, it, path, asked, free),
        Leased { waited, .. } => class!(DeadlineError, Leased, it, waited = waited.as_secs_f64()),
        Empty { .. } => class!(InvalidError, Empty, it),
        Cached { .. } => class!(InvalidError, Cached, it),
        NoSuchRow { index, rows, .. } => class!(NoSuchRowError, NoSuchRow, it, index, rows),
        ReadOnly { .. } => class!(InvalidError, ReadOnly, it),
        Invalid(_) => class!(InvalidError, Invalid, it),
        Io { path, source, .. } => class!(IoError, Io, it, path, code = source.raw_os_error()),
        Checkpoint { path, problem, .. } => {
            let is_unsupported =
                matches!(problem, tiered_storage::CheckpointProblem::Unsupported { .. });
            class!(DataError, Checkpoint, it, path, is_unsupported)
        }
        Timeout { what, waited, .. } => {
            class!(DeadlineError, Timeout, it, what, waited = waited.as_secs_f64())
        }
        PagesMissing { places, .. } => class!(DataError, PagesMissing, it, places),
        CacheFormat { path, version, .. } => class!(DataError, CacheFormat, it, path, version),
        FileChanged { path, .. } => class!(DataError, FileChanged, it, path),
        Corrupt { path, offset, expected, found, .. } => {
            class!(DataError, Corrupt, it, path, offset, expected, found)
        }
        _ => class!(Error, Other, it),
    })
}

fn of_group(error: &GroupError, it: &Bound<'_, PyDict>) -> PyResult<&'static str> {
    use GroupError::*;
    Ok(match error {
        Device(error) => of_device(error, it)?,
        Ended { cause, .. } => {
            it.set_item("had_ended", true)?;
            of_group(cause, it)?
        }
        Died { rank, .. } => class!(PeerError, Died, it, rank),
        Left { rank, .. } => class!(PeerError, Left, it, rank),
        Aborted { rank, .. } => class!(PeerError, Aborted, it, rank),
        PeerFailed { rank, .. } => class!(PeerError, PeerFailed, it, rank),
        Unreachable { ranks, .. } => class!(PeerError, Unreachable, it, ranks),
        Timeout { missing, waited, .. } => {
            class!(DeadlineError, Timeout, it, missing, waited = waited.as_secs_f64())
        }
        Mismatch { rank, call, other_rank, other_call, .. } => {
            class!(MismatchError, Mismatch, it, rank, call, other_rank, other_call)
        }
        SizeMismatch { rank, size, other_rank, other_size, .. } => {
            class!(MismatchError, SizeMismatch, it, rank, size, other_rank, other_size)
        }
        Unexpected { key, expected, found, .. } => {
            class!(MismatchError, Unexpected, it, key, expected, found = found.to_string())
        }
        OutOfTurn { key, next, rank, .. } => class!(MismatchError, OutOfTurn, it, key, next, rank),
        RankTaken { rank, .. } => class!(InvalidError, RankTaken, it, rank),
        NotOurs { owner, user, .. } => class!(InvalidError, NotOurs, it, owner, user),
        Invalid(_) => class!(InvalidError, Invalid, it),
        OutOfMemory { asked, free, .. } => class!(NoRoomError, OutOfMemory, it, asked, free),
        Corrupt { .. } => class!(DataError, Corrupt, it),
        Io { source, .. } => class!(IoError, Io, it, code = source.raw_os_error()),
        _ => class!(Error, Other, it),
    })
}
