//! The collectives on device memory, as users call them.

use device_backend::{DeviceBuffer, DeviceBufferMut, Stream};

use crate::{
    DType, Group, Op, Result,
    call::{Call, Counts, Kind, Type},
    error::require,
    memory::region::Regions,
};

/// A [`Group`]'s collectives on device memory. See [`Group::on`].
///
/// Each does what the group's method of the same name does, on buffers that hold elements of
/// `dtype`. Counts are in elements. Types of less than a byte must be passed as [`DType::U8`].
#[derive(Debug)]
#[must_use = "this does nothing until a collective is called on it"]
pub struct OnStream<'a> {
    group: &'a mut Group,
    stream: &'a Stream,
}

impl Group {
    /// The collectives on device memory, ordered after the work that is queued on `stream`.
    ///
    /// A call blocks until its result has been written, so any stream may use the result at once. When
    /// a call fails, its own copies have finished, but earlier work on `stream` may still be running.
    /// To avoid blocking, make the call inside [`submit`](Self::submit).
    ///
    /// In one call, either all ranks pass device memory or none does. A rank may use another stream for
    /// each call, but must always use the same device. The first call allocates the group's staging
    /// memory, and takes the driver lock to do so.
    ///
    /// ```
    /// use local_coll::{DType, Device, Group, Op};
    ///
    /// # let mut group = Group::builder(format!("on-{}", std::process::id()), 0, 1).join()?;
    /// let device = Device::auto()?;
    /// let (stream, mut gradients) = (device.stream()?, device.alloc(4096)?);
    /// stream.write(&mut gradients, &[0; 4096])?;
    /// group.on(&stream).all_reduce(&mut gradients, DType::BF16, Op::Average)?;
    ///
    /// let pending = group.submit(gradients, move |group, data| {
    ///     group.on(&stream).broadcast(data, DType::BF16, 0)
    /// });
    /// let gradients = pending.wait()?;
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn on<'a>(&'a mut self, stream: &'a Stream) -> OnStream<'a> {
        OnStream { group: self, stream }
    }
}

impl OnStream<'_> {
    /// Returns when every rank has called it, and the earlier work on each one's stream has ended.
    pub fn barrier(&mut self) -> Result<()> {
        let stream = self.stream;
        self.group.call(|engine| engine.meet(Kind::Barrier, Some(stream)))
    }

    /// [`Group::broadcast`], on device memory.
    pub fn broadcast(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..plain(Kind::Broadcast) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::all_gather`], on device memory.
    pub fn all_gather(&mut self, data: &mut impl DeviceBufferMut, dtype: DType) -> Result<()> {
        self.in_place(plain(Kind::AllGather), dtype, Counts::default(), data)
    }

    /// [`Group::all_gather_into`], on device memory.
    pub fn all_gather_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
    ) -> Result<()> {
        self.apart(plain(Kind::AllGather), dtype, Counts::default(), input, output)
    }

    /// [`Group::all_gather_uneven`], on device memory.
    pub fn all_gather_uneven(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        counts: &[usize],
    ) -> Result<()> {
        let counts = Counts { sent: counts, received: counts };
        self.in_place(plain(Kind::AllGatherUneven), dtype, counts, data)
    }

    /// [`Group::all_gather_uneven_into`], on device memory.
    pub fn all_gather_uneven_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        counts: &[usize],
    ) -> Result<()> {
        let counts = Counts { sent: counts, received: counts };
        self.apart(plain(Kind::AllGatherUneven), dtype, counts, input, output)
    }

    /// [`Group::gather`], on device memory.
    pub fn gather(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..plain(Kind::Gather) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::gather_into`], on device memory.
    pub fn gather_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..plain(Kind::Gather) };
        self.apart(call, dtype, Counts::default(), input, output)
    }

    /// [`Group::scatter`], on device memory.
    pub fn scatter(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..plain(Kind::Scatter) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::scatter_into`], on device memory.
    pub fn scatter_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        root: usize,
    ) -> Result<()> {
        let call = Call { root, ..plain(Kind::Scatter) };
        self.apart(call, dtype, Counts::default(), input, output)
    }

    /// [`Group::all_to_all`], on device memory.
    pub fn all_to_all(&mut self, data: &mut impl DeviceBufferMut, dtype: DType) -> Result<()> {
        self.in_place(plain(Kind::AllToAll), dtype, Counts::default(), data)
    }

    /// [`Group::all_to_all_into`], on device memory.
    pub fn all_to_all_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
    ) -> Result<()> {
        self.apart(plain(Kind::AllToAll), dtype, Counts::default(), input, output)
    }

    /// [`Group::all_to_all_uneven`], on device memory.
    pub fn all_to_all_uneven(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        counts: &[usize],
    ) -> Result<()> {
        let counts = Counts { sent: counts, received: counts };
        self.in_place(plain(Kind::AllToAllUneven), dtype, counts, data)
    }

    /// [`Group::all_to_all_uneven_into`], on device memory.
    pub fn all_to_all_uneven_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        let counts = Counts { sent: send_counts, received: receive_counts };
        self.apart(plain(Kind::AllToAllUneven), dtype, counts, input, output)
    }

    /// [`Group::reduce`], on device memory.
    pub fn reduce(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let call = Call { op, root, ..plain(Kind::Reduce) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::reduce_into`], on device memory.
    pub fn reduce_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let call = Call { op, root, ..plain(Kind::Reduce) };
        self.apart(call, dtype, Counts::default(), input, output)
    }

    /// [`Group::all_reduce`], on device memory.
    pub fn all_reduce(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
    ) -> Result<()> {
        let call = Call { op, ..plain(Kind::AllReduce) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::all_reduce_into`], on device memory.
    pub fn all_reduce_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
    ) -> Result<()> {
        let call = Call { op, ..plain(Kind::AllReduce) };
        self.apart(call, dtype, Counts::default(), input, output)
    }

    /// [`Group::reduce_scatter`], on device memory.
    pub fn reduce_scatter(
        &mut self,
        data: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
    ) -> Result<()> {
        let call = Call { op, ..plain(Kind::ReduceScatter) };
        self.in_place(call, dtype, Counts::default(), data)
    }

    /// [`Group::reduce_scatter_into`], on device memory.
    pub fn reduce_scatter_into(
        &mut self,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
        dtype: DType,
        op: Op,
    ) -> Result<()> {
        let call = Call { op, ..plain(Kind::ReduceScatter) };
        self.apart(call, dtype, Counts::default(), input, output)
    }

    fn in_place(
        &mut self,
        call: Call,
        dtype: DType,
        counts: Counts<'_>,
        data: &mut impl DeviceBufferMut,
    ) -> Result<()> {
        let stream = self.stream;
        self.group.call(|engine| {
            let call = typed(call, dtype)?;
            engine.on_regions(call, Some(stream), Regions::in_place(call, stream, data)?, counts)
        })
    }

    fn apart(
        &mut self,
        call: Call,
        dtype: DType,
        counts: Counts<'_>,
        input: &impl DeviceBuffer,
        output: &mut impl DeviceBufferMut,
    ) -> Result<()> {
        let stream = self.stream;
        self.group.call(|engine| {
            let call = typed(call, dtype)?;
            engine.on_regions(
                call,
                Some(stream),
                Regions::apart(call, stream, input, output)?,
                counts,
            )
        })
    }
}

fn plain(kind: Kind) -> Call {
    Call { is_on_device: true, ..Call::plain(kind) }
}

fn typed(call: Call, dtype: DType) -> Result<Call> {
    let name = call.name();
    require!(dtype.bits().is_multiple_of(8), "{name}: {dtype} is packed, so pass its bytes as u8");
    Ok(Call { element: Type::of_dtype(dtype), ..call })
}
