//! memlane and cudarc on one GPU: we adopt cudarc's stream and memory, and its kernel takes ours.
//!
//! `cargo run -p device-backend --features cudarc-0_19 --example beside_cudarc`

use std::error::Error;

use cudarc::{
    driver::{CudaContext, LaunchConfig, PushKernelArg},
    nvrtc::Ptx,
};
use device_backend::{Device, DeviceMemory, Stream};

/// `bytes[i] += 1`, one thread a byte.
const INCREMENT: &str = "
.version 6.0
.target sm_50
.address_size 64
.visible .entry increment(.param .u64 bytes) {
    .reg .u32 %block, %width, %thread, %value;
    .reg .u64 %at, %index;
    ld.param.u64 %at, [bytes];
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    cvt.u64.u32 %index, %thread;
    add.u64 %at, %at, %index;
    ld.u8 %value, [%at];
    add.u32 %value, %value, 1;
    st.u8 [%at], %value;
    ret;
}";
const LEN: u32 = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    // Ours first: without a driver this is an error, where cudarc would panic.
    let device = Device::cuda(0)?;
    let theirs = CudaContext::new(0)?.new_stream()?;
    let module = theirs.context().load_module(Ptx::from_src(INCREMENT))?;
    let increment = module.load_function("increment")?;
    // SAFETY: no graph is captured on the stream, and cudarc tracks the slice's uses.
    let (stream, their_memory) = unsafe {
        let slice = theirs.clone_htod(&vec![41u8; LEN as usize])?;
        (Stream::from_cudarc_0_19(&theirs)?, DeviceMemory::from_cudarc_0_19(slice)?)
    };

    // Their memory into ours, their kernel on ours, and ours to the host, all in one stream.
    let ours = device.alloc(LEN as usize)?;
    let (_, ours) = stream.copy(their_memory, ours).wait()?;
    // SAFETY: the kernel touches `LEN` bytes, and the download keeps `ours` until it has run.
    unsafe {
        theirs.launch_builder(&increment).arg(&ours.ptr()).launch(LaunchConfig::for_num_elems(LEN))
    }?;
    let (_, host) = stream.download(ours, device.pinned(LEN as usize)?).wait()?;

    assert!(host.iter().all(|&byte| byte == 42));
    println!("cudarc's kernel ran on memlane's memory, on {}", device.description());
    Ok(())
}
