//! Carries the store's errors inside candle's.

use std::{error, fmt};

use candle_core::{Error, Result};

/// candle prints a wrapped error with `Debug`, so that form is the message too.
struct Wrapped(tiered_storage::Error);

impl fmt::Display for Wrapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Wrapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl error::Error for Wrapped {}

/// The store's error that caused this one, if any did.
pub fn store_error(error: &Error) -> Option<&tiered_storage::Error> {
    match error {
        Error::WrappedContext { wrapped, .. } => wrapped.downcast_ref::<Wrapped>().map(|it| &it.0),
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => store_error(inner),
        _ => None,
    }
}

pub(crate) trait During<T> {
    /// Turns a failure into candle's error, which says what was being done.
    fn during(self, what: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<tiered_storage::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, what: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::WrappedContext {
            wrapped: Box::new(Wrapped(error.into())),
            context: format!("while {what}"),
        })
    }
}
