//! The MPIs that we race, and their settings. No one setting is the best for every case.

use super::work::{Operation, Work};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peer {
    OpenMpi,
    /// With the shared-memory collectives that are off by default.
    OpenMpiCollSm,
    /// With UCX, which is off by default on a host with no fast network card.
    OpenMpiUcx,
    Mpich,
}

/// Above this many bytes the default components of the collectives are the fastest.
const TUNED_UP_TO: usize = 256 << 10;

impl Peer {
    pub(super) const ALL: [Self; 4] =
        [Self::OpenMpi, Self::OpenMpiCollSm, Self::OpenMpiUcx, Self::Mpich];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::OpenMpi => "Open MPI",
            Self::OpenMpiCollSm => "coll/sm of Open MPI",
            Self::OpenMpiUcx => "pml/ucx of Open MPI",
            Self::Mpich => "MPICH",
        }
    }

    /// Whether it runs components that are not its defaults.
    pub(super) fn is_tuned(self) -> bool {
        matches!(self, Self::OpenMpiCollSm | Self::OpenMpiUcx)
    }

    pub(super) fn enters(self, work: Work) -> bool {
        use Operation::{AllGather, AllToAll, ReduceScatter, RoundTrip};
        let is_lacking = self == Self::OpenMpiCollSm
            && matches!(work.operation, AllGather | AllToAll | ReduceScatter);
        let is_transport = self == Self::OpenMpiUcx && work.operation == RoundTrip;
        !is_lacking && (!self.is_tuned() || is_transport || work.bytes() <= TUNED_UP_TO)
    }

    /// All keep to shared memory, so none looks for a network.
    pub(super) fn environment(self) -> &'static [(&'static str, &'static str)] {
        const OB1: (&str, &str) = ("OMPI_MCA_pml", "ob1");
        const BTL: (&str, &str) = ("OMPI_MCA_btl", "self,sm");
        const UCX: (&str, &str) = ("UCX_TLS", "self,sm");
        match self {
            Self::OpenMpi => &[OB1, BTL],
            Self::OpenMpiCollSm => &[OB1, BTL, ("OMPI_MCA_coll_sm_priority", "100")],
            Self::OpenMpiUcx => &[
                ("OMPI_MCA_pml", "ucx"),
                ("OMPI_MCA_pml_ucx_tls", "any"),
                ("OMPI_MCA_pml_ucx_devices", "any"),
                BTL,
                UCX,
            ],
            Self::Mpich => &[UCX],
        }
    }
}
