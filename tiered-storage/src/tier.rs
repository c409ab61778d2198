//! The three places where a buffer's bytes can be.

use std::fmt;

/// A place where a buffer's bytes can be. Faster tiers sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// The device's memory.
    Device,
    /// Pinned host memory.
    Host,
    /// A spill file, or the file that the buffer came from.
    File,
}

impl Tier {
    pub(crate) const ALL: [Self; 3] = [Self::Device, Self::Host, Self::File];

    pub(crate) fn name(self) -> &'static str {
        ["device", "host", "file"][self as usize]
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of tiers.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tiers(u8);

impl Tiers {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) const fn only(tier: Tier) -> Self {
        Self(1 << tier as u8)
    }

    pub(crate) const fn faster_than(tier: Tier) -> Self {
        Self((1 << tier as u8) - 1)
    }

    pub(crate) const fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    pub(crate) const fn has(self, tier: Tier) -> bool {
        self.meets(Self::only(tier))
    }

    pub(crate) const fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn fastest(self) -> Option<Tier> {
        Tier::ALL.get(self.0.trailing_zeros() as usize).copied()
    }

    /// Fastest first.
    pub(crate) fn iter(self) -> impl Iterator<Item = Tier> {
        Tier::ALL.into_iter().filter(move |&tier| self.has(tier))
    }
}

impl std::ops::BitOr for Tiers {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::ops::Sub for Tiers {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Debug for Tiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
