//! Choosing a backend. This is the one place that knows which are compiled in.

use std::{
    env,
    sync::{Once, OnceLock},
};

use crate::{Device, Error, Result, backends::host::Host};

impl Device {
    /// The first device of the first compiled-in backend that has one, or else the host.
    ///
    /// `MEMLANE_BACKEND=cuda`, `rocm` or `host` forces a backend.
    ///
    /// # Errors
    ///
    /// Fails if the forced backend has no device, or if a device is there but can't be opened.
    pub fn auto() -> Result<Self> {
        #[cfg(feature = "testing")]
        if let Some(ordinal) = crate::testing::chosen_gpu() {
            return Self::auto_nth(ordinal);
        }
        Self::auto_nth(0)
    }

    /// The device with this ordinal, such as a local rank, of the backend that [`auto`](Self::auto)
    /// takes. The host answers for every ordinal.
    ///
    /// # Errors
    ///
    /// As for `auto`, and [`Error::NoSuchDevice`] for an ordinal past the last GPU.
    pub fn auto_nth(ordinal: usize) -> Result<Self> {
        Self::choose(|_| Ok(ordinal))
    }

    /// The calling thread's [current](Self::current_ordinal) device, of the backend that
    /// [`auto`](Self::auto) takes.
    ///
    /// # Errors
    ///
    /// As for `auto`.
    pub fn auto_current() -> Result<Self> {
        Self::choose(Self::current_ordinal)
    }

    /// The ordinal of the GPU that is current on the calling thread, as `cudaSetDevice` or
    /// `hipSetDevice` left it. It is 0 if the thread has chosen none, and on the host. `backend` is
    /// `cuda`, `rocm` or `host`. The call creates no context.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without the backend's feature, its driver or a card.
    pub fn current_ordinal(backend: &str) -> Result<usize> {
        match backend {
            "host" => Ok(0),
            #[cfg(feature = "cuda")]
            "cuda" => crate::backends::cuda::current_ordinal(),
            #[cfg(not(feature = "cuda"))]
            "cuda" => not_compiled_in("cuda", 0),
            #[cfg(feature = "rocm")]
            "rocm" => crate::backends::rocm::current_ordinal(),
            #[cfg(not(feature = "rocm"))]
            "rocm" => not_compiled_in("rocm", 0),
            other => Err(Error::Invalid(format!("the backend {other:?} isn't cuda, rocm or host"))),
        }
    }

    /// Chooses the backend, and calls `ordinal` with its name to choose the device.
    fn choose(ordinal: impl Fn(&str) -> Result<usize>) -> Result<Self> {
        let forced = env::var_os("MEMLANE_BACKEND").unwrap_or_default();
        match forced.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "auto" => Self::first_available(ordinal),
            "host" => Ok(Self::host()),
            "cuda" => Self::cuda(ordinal("cuda")?),
            "rocm" => Self::rocm(ordinal("rocm")?),
            other => Err(Error::Invalid(format!(
                "MEMLANE_BACKEND is {other:?}; set it to cuda, rocm or host, or unset it"
            ))),
        }
    }

    fn first_available(ordinal: impl Fn(&str) -> Result<usize>) -> Result<Self> {
        let compiled_in = [
            cfg!(feature = "cuda").then_some(("cuda", Self::cuda as fn(_) -> _)),
            cfg!(feature = "rocm").then_some(("rocm", Self::rocm as fn(_) -> _)),
        ];
        let mut errors = Vec::new();
        for (backend, open) in compiled_in.into_iter().flatten() {
            match ordinal(backend).and_then(open) {
                Err(error @ Error::Unavailable { .. }) => errors.push(error.to_string()),
                opened => return opened,
            }
        }
        if !errors.is_empty() {
            static LOGGED: Once = Once::new();
            let error = errors.join(". ");
            LOGGED.call_once(|| tracing::warn!(%error, "using the host backend"));
        }
        Ok(Self::host())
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
        return open_once("cuda", ordinal, crate::backends::cuda::Cuda::new);
        #[cfg(not(feature = "cuda"))]
        not_compiled_in("cuda", ordinal)
    }

    /// The AMD GPU with this ordinal. `MEMLANE_HIP_LIBRARY` can hold the path of HIP's runtime.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without the `rocm` feature, the runtime or a card, and
    /// [`Error::NoSuchDevice`] for an ordinal past the last.
    pub fn rocm(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "rocm")]
        return open_once("rocm", ordinal, crate::backends::rocm::Rocm::new);
        #[cfg(not(feature = "rocm"))]
        not_compiled_in("rocm", ordinal)
    }
}

/// Opens each GPU only once. Memory and streams can be used together only if their `Device`s are equal.
#[cfg(any(feature = "cuda", feature = "rocm"))]
fn open_once<B: crate::backend::Backend>(
    backend: &'static str,
    ordinal: usize,
    open: fn(usize) -> Result<B>,
) -> Result<Device> {
    use std::{
        collections::{BTreeMap, btree_map::Entry},
        sync::Mutex,
    };
    static OPEN: Mutex<BTreeMap<(&str, usize), Device>> = Mutex::new(BTreeMap::new());
    Ok(match crate::sync::lock(&OPEN).entry((backend, ordinal)) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            let device = Device::from_backend(open(ordinal)?);
            // A runtime may put most of its start off until a call needs the device.
            let _ = device.memory_info();
            crate::backends::vendor::watch_for_exit();
            entry.insert(device).clone()
        }
    })
}

#[cfg(not(all(feature = "cuda", feature = "rocm")))]
fn not_compiled_in<T>(backend: &str, _ordinal: usize) -> Result<T> {
    Err(Error::Unavailable {
        backend: backend.into(),
        reason: format!("this program was built without the `{backend}` feature"),
    })
}
