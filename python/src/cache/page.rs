//! A page as a tensor on the CPU, and the label that carries its type and shape.

use std::{ptr, sync::Arc};

use pyo3::{prelude::*, types::PyCapsule};
use tiered_storage::Page;

use crate::{
    dlpack::{self, CPU, Export, Layout, Location},
    dtype::Element,
    error::Result,
};

/// A text like `bfloat16[2,3]`. Directories keep it, so later releases must read it too.
pub(super) fn label(layout: &Layout) -> String {
    let extents: Vec<_> = layout.shape.iter().map(usize::to_string).collect();
    format!("{}[{}]", layout.element.name, extents.join(","))
}

fn layout_in(label: &[u8]) -> Option<Layout> {
    let (name, extents) = str::from_utf8(label).ok()?.strip_suffix(']')?.split_once('[')?;
    let shape = extents.split_terminator(',').map(|it| it.parse().ok()).collect::<Option<_>>()?;
    Some(Layout::new(Element::named(name).ok().filter(|it| it.has_an_address())?, shape))
}

/// A copy of a page. `from_dlpack(page)` makes a tensor of it, in any library.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct CachePage {
    /// It only keeps the memory, which tensors reach through `address`.
    bytes: Arc<Vec<u8>>,
    address: usize,
    layout: Layout,
}

impl CachePage {
    /// A page whose label doesn't describe it, as when a Rust program put it, is a row of bytes.
    pub(super) fn new(page: Page) -> Self {
        let (mut bytes, layout) = (page.bytes, layout_in(&page.label));
        let layout = layout.filter(|it| it.bytes().is_ok_and(|len| len == bytes.len()));
        let layout = layout.unwrap_or_else(|| Layout::of_bytes(bytes.len()));
        // The system's allocator aligns whatever it gives for any element that fits in it.
        let address = if bytes.is_empty() { 0 } else { bytes.as_mut_ptr().expose_provenance() };
        Self { bytes: Arc::new(bytes), address, layout }
    }
}

#[pymethods]
impl CachePage {
    fn __dlpack_device__(&self) -> Location {
        CPU
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Location>,
        copy: Option<bool>,
    ) -> Result<Py<PyCapsule>> {
        // No work is queued on the memory, so no stream has to wait.
        let _ = stream;
        dlpack::refuse_copies(CPU, dl_device, copy)?;
        let export = Export {
            ptr: ptr::with_exposed_provenance_mut(self.address),
            location: CPU,
            layout: &self.layout,
            is_writable: true,
            owner: Box::new(self.bytes.clone()),
        };
        export.into_capsule(py, max_version.is_some_and(|(major, _)| major >= 1))
    }
}
