//! Choosing a backend. This is the one place that knows which are compiled in.

use std::{env, sync::OnceLock};

use crate::{Device, Error, Result, host::Host};

impl Device {
    /// The first device of the first compiled-in backend that has one, or else the host.
    ///
    /// `MEMLANE_BACKEND=cuda`, `rocm` or `host` forces a backend.
    ///
    /// # Errors
    ///
    /// Fails if the forced backend has no device, or if a device is there but can't be opened.
    pub fn auto() -> Result<Self> {
        let forced = env::var_os("MEMLANE_BACKEND").unwrap_or_default();
        match forced.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "auto" => Self::first_available(),
            "host" => Ok(Self::host()),
            "cuda" => Self::cuda(0),
            "rocm" => Err(not_compiled_in("rocm")),
            other => Err(Error::Invalid(format!(
                "MEMLANE_BACKEND is {other:?}; set it to cuda, rocm or host, or unset it"
            ))),
        }
    }

    fn first_available() -> Result<Self> {
        match Self::cuda(0) {
            Err(error @ Error::Unavailable { .. }) => {
                if cfg!(feature = "cuda") {
                    static LOGGED: std::sync::Once = std::sync::Once::new();
                    LOGGED.call_once(|| tracing::warn!(%error, "using the host backend"));
                }
                Ok(Self::host())
            }
            opened => opened,
        }
    }

    /// The host: device memory is ordinary memory, and each stream is a thread.
    pub fn host() -> Self {
        static HOST: OnceLock<Device> = OnceLock::new();
        HOST.get_or_init(|| Self::from_backend(Host)).clone()
    }

    /// The NVIDIA GPU with this ordinal, in its primary context, which PyTorch and cudarc use too.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without the `cuda` feature, a driver or a card, and
    /// [`Error::NoSuchDevice`] for an ordinal past the last.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return crate::cuda::open(ordinal);
        #[cfg(not(feature = "cuda"))]
        {
            let _ = ordinal;
            Err(not_compiled_in("cuda"))
        }
    }
}

fn not_compiled_in(backend: &str) -> Error {
    Error::Unavailable {
        backend: backend.into(),
        reason: format!("this program was built without the `{backend}` feature"),
    }
}
