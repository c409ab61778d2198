//! The calls by which PyTorch would rebuild a tensor, read as a description of it. Pure.

use device_backend::DType::{self, *};

use super::{
    super::excerpt,
    Problem, bad,
    pickle::{Call, Node, Pickle, Value},
};
use crate::checkpoint::header::{
    BlockType, MAX_DIMENSIONS, TensorHeader, plain_len, row_major_strides,
};

/// Ours, its name, and the class of its storages. Newer types have untyped storages.
const TYPES: &[(DType, &str, Option<&str>)] = &[
    (F32, "float32", Some("FloatStorage")),
    (BF16, "bfloat16", Some("BFloat16Storage")),
    (F16, "float16", Some("HalfStorage")),
    (F64, "float64", Some("DoubleStorage")),
    (Bool, "bool", Some("BoolStorage")),
    (U8, "uint8", Some("ByteStorage")),
    (I8, "int8", Some("CharStorage")),
    (I16, "int16", Some("ShortStorage")),
    (I32, "int32", Some("IntStorage")),
    (I64, "int64", Some("LongStorage")),
    (C64, "complex64", Some("ComplexFloatStorage")),
    (C128, "complex128", Some("ComplexDoubleStorage")),
    (U16, "uint16", None),
    (U32, "uint32", None),
    (U64, "uint64", None),
    (F8E4M3, "float8_e4m3fn", None),
    (F8E4M3Fnuz, "float8_e4m3fnuz", None),
    (F8E5M2, "float8_e5m2", None),
    (F8E5M2Fnuz, "float8_e5m2fnuz", None),
    (F8E8M0, "float8_e8m0fnu", None),
];

const FP4_PAIR: &str = "float4_e2m1fn_x2";

/// Types that no `DType` describes, with the integer of their width and the values in one.
const BLOCKS: &[(DType, &str, usize)] = &[
    (U8, FP4_PAIR, 2),
    (U8, "float8_e5m3fnu", 1),
    (U32, "complex32", 1),
    (U32, "bcomplex32", 1),
    (U8, "bits8", 1),
    (U16, "bits16", 1),
    (U8, "bits1x8", 8),
    (U8, "bits2x4", 4),
    (U8, "bits4x2", 2),
];

/// A parameter around a subclass around a tensor is the most that PyTorch writes.
const MAX_WRAPPERS: usize = 8;
/// A storage's key is a number, and is looked up once for each tensor.
const MAX_KEY: usize = 255;

/// A row of elements outside the pickle, which several tensors may share.
#[derive(Clone, Copy)]
pub(super) struct Storage<'a> {
    pub(super) key: &'a [u8],
    pub(super) dtype: DType,
    /// In bytes.
    pub(super) len: usize,
}

impl<'a> Storage<'a> {
    /// Reads a persistent id, unless it stands for something else than a storage of plain elements.
    pub(super) fn of(pickle: &Pickle<'a>, id: Value<'a>) -> Option<Self> {
        use Value::{Int, Text};
        // The old format adds a place for views of storages, which PyTorch 0.4 gave up.
        let (&[Text(b"storage"), class, Text(key), _device, Int(count)]
        | &[Text(b"storage"), class, Text(key), _device, Int(count), Value::None]) =
            pickle.sequence(id)?
        else {
            return None;
        };
        if key.len() > MAX_KEY {
            return None;
        }
        let dtype = match pickle.global(class)?.1 {
            b"UntypedStorage" => U8,
            class => TYPES.iter().find(|row| row.2.map(str::as_bytes) == Some(class))?.0,
        };
        Some(Self { key, dtype, len: plain_len(&[count.try_into().ok()?], dtype.bits() / 8)? })
    }
}

/// A tensor whose offset still counts from the start of its storage.
pub(super) type Placed<'a> = (TensorHeader, Storage<'a>);

/// The tensor that `call` would make, if it would make one.
pub(super) fn of<'a>(
    pickle: &Pickle<'a>,
    call: &Call<'a>,
    name: &str,
) -> Result<Option<Placed<'a>>, Problem> {
    let (mut function, mut arguments) = (call.function, call.arguments);
    for depth in 0..MAX_WRAPPERS {
        let rebuilds = match pickle.global(function) {
            Some((b"torch._utils" | b"torch._tensor" | b"torch.tensor", function)) => {
                function.strip_prefix(b"_rebuild_")
            }
            _ => None,
        };
        let Some(rebuilds) = rebuilds else {
            return if depth == 0 { Ok(None) } else { Err(malformed(name)) };
        };
        (function, arguments) = match (rebuilds, pickle.sequence(arguments).unwrap_or_default()) {
            (b"tensor" | b"tensor_v2", all) => return view(pickle, name, all, None, all.get(6)),
            (b"tensor_v3", all @ [_, _, _, _, _, _, dtype, ..]) => {
                return view(pickle, name, all, Some(*dtype), all.get(7));
            }
            (
                b"parameter" | b"parameter_with_state" | b"device_tensor_from_cpu_tensor",
                &[data, ..],
            ) => match pickle.node(data) {
                Some(Node::Call(inner)) => (inner.function, inner.arguments),
                _ => break,
            },
            (b"from_type" | b"from_type_v2", &[function, class, arguments, state]) => {
                let (module, class) = pickle.global(class).ok_or_else(|| malformed(name))?;
                // The attributes of a subclass, such as a scale, may change what its elements mean.
                if (module, class) != (b"torch", b"Tensor") && !is_empty(pickle, state) {
                    let class = format!("{}.{}", excerpt(module), excerpt(class));
                    return Err(unsupported(name, &format!("is of the subclass {class:?}")));
                }
                (function, arguments)
            }
            (b"sparse_tensor", _) => return Err(unsupported(name, "is sparse")),
            (b"qtensor", _) => return Err(unsupported(name, "has one of PyTorch's `qint` types")),
            (b"meta_tensor_no_storage", _) => {
                return Err(unsupported(name, "was on the meta device, and has no data"));
            }
            (other, _) => {
                let kind = excerpt(other).replace('_', " ");
                return Err(unsupported(name, &format!("is of the kind {kind:?}")));
            }
        };
    }
    Err(malformed(name))
}

fn view<'a>(
    pickle: &Pickle<'a>,
    name: &str,
    arguments: &[Value<'a>],
    dtype: Option<Value<'a>>,
    flags: Option<&Value<'a>>,
) -> Result<Option<Placed<'a>>, Problem> {
    let numbers = |value| {
        let items = pickle.sequence(value).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| natural(item)).collect::<Option<Vec<_>>>()
    };
    let parts = || {
        let &[storage, first, shape, strides, ..] = arguments else { return None };
        let &Node::Persistent(id) = pickle.node(storage)? else { return None };
        let (shape, strides) = (numbers(shape)?, numbers(strides)?);
        (shape.len() == strides.len()).then_some(())?;
        Some((Storage::of(pickle, id)?, natural(first)?, shape, strides))
    };
    let (storage, first, mut shape, strides) = parts().ok_or_else(|| malformed(name))?;
    if flags.is_some_and(|&flags| !is_empty(pickle, flags)) {
        return Err(unsupported(name, "is a view that conjugates or negates its elements"));
    }
    let (mut dtype, mut block_type) = match dtype {
        Some(dtype) => named_type(pickle.global(dtype).ok_or_else(|| malformed(name))?.1, name)?,
        None => (storage.dtype, None),
    };

    let (name, width) = (name.to_owned(), dtype.bits() / 8);
    let lens = plain_len(&shape, width).zip(span(&shape, &strides, width));
    let Some((plain, len)) = lens else { return Err(Problem::ShapeOverflow { name, shape }) };
    let start = if plain == 0 { 0 } else { first.saturating_mul(width) };
    let end = start.saturating_add(len);
    if end > storage.len {
        let [start, end, data_len] = [start, end, storage.len].map(|it| it as u64);
        return Err(Problem::OutOfRange { name, start, end, data_len });
    }
    let mut steps = strides.iter().zip(row_major_strides(&shape)).zip(&shape);
    let is_in_a_row = plain == 0 || steps.all(|((&it, ours), &extent)| it == ours || extent == 1);
    // As in safetensors, the shape of FP4 values counts each of a pair.
    if let (true, Some(BlockType { name: FP4_PAIR, .. }), Some(row)) =
        (is_in_a_row, block_type, shape.last_mut())
    {
        (dtype, block_type, *row) = (F4, None, *row * 2);
    }
    let (strides, offset) = ((!is_in_a_row).then_some(strides), start as u64);
    Ok(Some((TensorHeader { name, dtype, shape, strides, block_type, offset, len }, storage)))
}

/// The bytes from a tensor's first element to the end of its last.
fn span(shape: &[usize], strides: &[usize], width: usize) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let add = |sum: usize, (extent, stride): (&usize, &usize)| {
        sum.checked_add((extent - 1).checked_mul(*stride)?)
    };
    shape.iter().zip(strides).try_fold(1, add)?.checked_mul(width)
}

fn named_type(dtype: &[u8], tensor: &str) -> Result<(DType, Option<BlockType>), Problem> {
    if let Some(row) = TYPES.iter().find(|row| row.1.as_bytes() == dtype) {
        return Ok((row.0, None));
    }
    match BLOCKS.iter().find(|row| row.1.as_bytes() == dtype) {
        Some(&(dtype, name, values)) => {
            Ok((dtype, Some(BlockType { name, values, bytes: dtype.bits() / 8 })))
        }
        None => Err(unsupported(tensor, &format!("has the unknown type {:?}", excerpt(dtype)))),
    }
}

fn natural(value: Value<'_>) -> Option<usize> {
    if let Value::Int(number) = value { number.try_into().ok() } else { None }
}

fn is_empty<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    matches!(value, Value::None)
        || matches!(pickle.node(value), Some(Node::Dict(entries)) if entries.is_empty())
}

fn malformed(name: &str) -> Problem {
    bad(format!("the storage, shape or strides of tensor {name:?} aren't as PyTorch writes them"))
}

fn unsupported(name: &str, how: &str) -> Problem {
    let remedy = "load it with `torch.load`, and save plain tensors";
    Problem::Unsupported { what: format!("tensor {name:?} {how}"), remedy }
}
