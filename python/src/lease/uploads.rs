//! Uploads that were still running when their leases were returned, and whose failures must still be
//! reported.

use std::{collections::VecDeque, mem, sync::Mutex};

use pyo3::prelude::*;
use tiered_storage::Pending;

use crate::{error::Result, lock, wait::wait};

#[pyclass(frozen, module = "memlane._native")]
#[derive(Default)]
pub(crate) struct Uploads(Mutex<VecDeque<Pending<()>>>);

impl Uploads {
    pub(crate) fn follow(&self, arrived: Pending<()>) {
        lock(&self.0).push_back(arrived);
    }

    /// Returns the error of a finished upload that failed. Each error is returned once, and nothing is
    /// waited for.
    pub(crate) fn check(&self) -> Result<()> {
        let mut uploads = lock(&self.0);
        while let Some(ended) = uploads.pop_front_if(|it| it.is_done()) {
            ended.wait()?;
        }
        Ok(())
    }

    pub(crate) fn add(&self, arrived: Pending<()>) -> Result<()> {
        self.follow(arrived);
        self.check()
    }
}

#[pymethods]
impl Uploads {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Waits for all, and raises if one has failed. They are forgotten either way.
    fn wait(&self, py: Python<'_>) -> Result<()> {
        let uploads = mem::take(&mut *lock(&self.0));
        uploads.into_iter().try_for_each(|it| wait(py, it))
    }
}
