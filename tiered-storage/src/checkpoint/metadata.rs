//! The values that a checkpoint holds beside its tensors.

/// A value of [`Checkpoint::typed_metadata`](crate::Checkpoint::typed_metadata), in the type that
/// its file gave it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "a number's variant is named for its type")]
pub enum MetadataValue {
    Bool(bool),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    F32(f32),
    F64(f64),
    String(String),
    /// A string that isn't UTF-8, as some tokens of a vocabulary are.
    Bytes(Vec<u8>),
    /// Its items may be arrays too.
    Array(Vec<MetadataValue>),
}

impl MetadataValue {
    pub(super) fn of_text(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::String)
    }

    /// An integer of any width, if `T` can hold it. Writers differ on the width of one key.
    pub fn as_integer<T: TryFrom<i128>>(&self) -> Option<T> {
        let wide: i128 = match *self {
            Self::U8(it) => it.into(),
            Self::U16(it) => it.into(),
            Self::U32(it) => it.into(),
            Self::U64(it) => it.into(),
            Self::I8(it) => it.into(),
            Self::I16(it) => it.into(),
            Self::I32(it) => it.into(),
            Self::I64(it) => it.into(),
            _ => return None,
        };
        wide.try_into().ok()
    }

    /// A float of either width.
    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Self::F32(it) => Some(it.into()),
            Self::F64(it) => Some(it),
            _ => None,
        }
    }

    /// The value, if it is a `Bool`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(it) = self { Some(*it) } else { None }
    }

    /// The value, if it is a `String`.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(it) = self { Some(it) } else { None }
    }

    /// The items, if it is an `Array`.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(it) = self { Some(it) } else { None }
    }

    /// A string, a number or a truth value as text.
    pub(super) fn to_text(&self) -> Option<String> {
        match self {
            Self::String(it) => Some(it.clone()),
            Self::Bool(it) => Some(it.to_string()),
            Self::F32(it) => Some(it.to_string()),
            Self::F64(it) => Some(it.to_string()),
            _ => self.as_integer::<i128>().map(|it| it.to_string()),
        }
    }
}
