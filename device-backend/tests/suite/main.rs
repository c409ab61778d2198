//! The backend that `MEMLANE_BACKEND` names, through the public API.

mod all_work;
mod api;
mod communicator;
mod cuda;
mod driver_lock;
mod exit;
mod faults;
mod host_graphs;
mod memory_limit;
mod nccl;
mod process;
mod rocm;
mod rocm_kernels;
mod second_gpu;
mod selection;

mod conformance {
    device_backend::conformance_tests!(device_backend::Device::auto()?);
}

/// The wrapper is a backend too, and slow copies must change nothing.
mod conformance_with_delays {
    use device_backend::{Device, Result, testing::Faults};

    fn slow_device() -> Result<Device> {
        let (device, faults) = Faults::wrap(&Device::auto()?);
        faults.delay_copies(std::time::Duration::from_millis(1));
        Ok(device)
    }

    device_backend::conformance_tests!(slow_device()?);
}
