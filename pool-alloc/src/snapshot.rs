//! A pool at one moment, in the form that PyTorch's memory viewer reads.

use std::collections::HashMap;
use std::ops::Range;

use crate::BlockInfo;
use crate::trace::{Event, Recording};

/// A pool's regions and blocks at one moment, from [`Pool::snapshot`](crate::Pool::snapshot).
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub(crate) regions: Vec<Range<u64>>,
    pub(crate) blocks: Vec<BlockInfo>,
    pub(crate) history: Recording,
}

impl Snapshot {
    /// The live blocks that aren't empty, from the lowest address up.
    pub fn blocks(&self) -> &[BlockInfo] {
        &self.blocks
    }

    /// The contents of a `.pickle` file that <https://pytorch.org/memory_viz> opens.
    ///
    /// Regions are its segments, and a live block's label stands in place of its stack trace.
    pub fn to_pickle(&self) -> Vec<u8> {
        let segments = self.regions.iter().map(|region| self.segment(region)).collect();
        let mut labels: HashMap<_, _> =
            self.blocks.iter().map(|it| (it.addr, it.label())).collect();
        let mut events = Vec::new();
        // Backwards, because only the last allocation at an address is the block that is alive.
        for (time, &Event { addr, size, asked }) in self.history.events.iter().enumerate().rev() {
            let (actions, label) = match asked {
                Some(_) => (&["alloc"][..], labels.remove(&addr).flatten()),
                None => (&["free_completed", "free_requested"][..], None),
            };
            events.extend(actions.iter().map(|action| {
                Value::Dict(vec![
                    ("action", Value::Text(action)),
                    ("addr", Value::Int(addr)),
                    ("size", Value::Int(size)),
                    ("stream", Value::Int(0)),
                    ("time_us", Value::Int(time as u64)),
                    ("frames", frames(label)),
                ])
            }));
        }
        events.reverse();
        let all = vec![
            ("segments", Value::List(segments)),
            ("device_traces", Value::List(vec![Value::List(events)])),
        ];

        let mut bytes = vec![PROTO, 4];
        Value::Dict(all).write(&mut bytes);
        bytes.push(STOP);
        bytes
    }

    fn segment(&self, region: &Range<u64>) -> Value<'_> {
        let [first, end] =
            [region.start, region.end].map(|at| self.blocks.partition_point(|it| it.addr < at));
        let (live, mut entries, mut at) = (&self.blocks[first..end], Vec::new(), region.start);
        let entry = |addr, size, asked, state, label| {
            Value::Dict(vec![
                ("address", Value::Int(addr)),
                ("size", Value::Int(size)),
                ("requested_size", Value::Int(asked)),
                ("state", Value::Text(state)),
                ("frames", frames(label)),
            ])
        };
        let hole =
            |start, end| (start < end).then(|| entry(start, end - start, 0, "inactive", None));
        for block in live {
            entries.extend(hole(at, block.addr));
            entries.push(entry(
                block.addr,
                block.size,
                block.asked,
                "active_allocated",
                block.label(),
            ));
            at = block.addr + block.size;
        }
        entries.extend(hole(at, region.end));
        let used = live.iter().map(|block| block.size).sum();
        Value::Dict(vec![
            ("device", Value::Int(0)),
            ("address", Value::Int(region.start)),
            ("total_size", Value::Int(region.end - region.start)),
            ("allocated_size", Value::Int(used)),
            ("active_size", Value::Int(used)),
            ("requested_size", Value::Int(live.iter().map(|block| block.asked).sum())),
            ("stream", Value::Int(0)),
            ("segment_type", Value::Text("large")),
            ("segment_pool_id", Value::List(vec![Value::Int(0), Value::Int(0)])),
            ("frames", frames(None)),
            ("blocks", Value::List(entries)),
        ])
    }
}

fn frames(label: Option<&str>) -> Value<'_> {
    let frame = |name| {
        Value::Dict(vec![
            ("filename", Value::Text("label")),
            ("line", Value::Int(0)),
            ("name", Value::Text(name)),
        ])
    };
    Value::List(label.map(frame).into_iter().collect())
}

// The viewer has an unpickler of its own, which knows few of the format's instructions.
const PROTO: u8 = 0x80;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const INT: u8 = b'J';
const LONG: u8 = 0x8a;
const TEXT: u8 = b'X';
const LIST: [u8; 2] = *b"]e";
const DICT: [u8; 2] = *b"}u";

enum Value<'a> {
    Int(u64),
    Text(&'a str),
    List(Vec<Self>),
    Dict(Vec<(&'static str, Self)>),
}

impl Value<'_> {
    fn write(&self, to: &mut Vec<u8>) {
        match self {
            Self::Int(number) => match i32::try_from(*number) {
                Ok(small) => to.extend([INT].into_iter().chain(small.to_le_bytes())),
                // As few bytes as leave the sign clear.
                Err(_) => {
                    let len = u8::try_from((number.ilog2() + 1) / 8 + 1).unwrap_or(9);
                    to.extend(
                        [LONG, len]
                            .into_iter()
                            .chain(u128::from(*number).to_le_bytes().into_iter().take(len.into())),
                    );
                }
            },
            Self::Text(text) => {
                let text = &text[..text.floor_char_boundary(1 << 20)];
                to.push(TEXT);
                to.extend(
                    u32::try_from(text.len())
                        .unwrap_or(0)
                        .to_le_bytes()
                        .into_iter()
                        .chain(text.bytes()),
                );
            }
            Self::List(items) => {
                to.push(LIST[0]);
                // The viewer passes a batch as one call's arguments, which has a limit.
                for batch in items.chunks(1000) {
                    to.push(MARK);
                    batch.iter().for_each(|item| item.write(to));
                    to.push(LIST[1]);
                }
            }
            Self::Dict(pairs) => {
                to.extend([DICT[0], MARK]);
                for (key, value) in pairs {
                    Value::Text(key).write(to);
                    value.write(to);
                }
                to.push(DICT[1]);
            }
        }
    }
}
