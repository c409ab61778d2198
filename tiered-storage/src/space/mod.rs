//! How each budget is divided. Nothing here touches memory.

pub(crate) mod stable;
