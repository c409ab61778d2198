//! Reads a pickle into a graph of plain data. Pure, and nothing is imported or called: a call is
//! only a node that names its function and its arguments.
//!
//! No crate is fit for this. `serde-pickle` lacks persistent ids, which every tensor has, and
//! `repugnant-pickle` calls itself low-effort scraping. `anamnesis` hides offsets and strides.

use std::collections::HashMap;

use super::{Problem, bad};

/// A tensor takes about 30. Each makes at most one node, so this bounds the memory too.
pub(super) const MAX_INSTRUCTIONS: u64 = 10_000_000;

#[derive(Debug, Clone, Copy)]
pub(super) enum Value<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// UTF-8, if its writer kept to the rules.
    Text(&'a [u8]),
    /// Bytes, or an integer beyond 64 bits.
    Other,
    /// A place among the nodes. A reference through the memo copies only this, and nodes own no
    /// others, so neither sharing nor depth costs anything here.
    Node(usize),
}

#[derive(Debug)]
pub(super) enum Node<'a> {
    /// A tuple, a list or a set.
    Sequence(Vec<Value<'a>>),
    /// Keys and values in turn.
    Dict(Vec<Value<'a>>),
    /// A module, and a name in it.
    Global(&'a [u8], &'a [u8]),
    /// Something that lies outside the pickle, by its id.
    Persistent(Value<'a>),
    Call(Box<Call<'a>>),
}

/// The object that a call would make, and what would then be put into it.
#[derive(Debug)]
pub(super) struct Call<'a> {
    pub(super) function: Value<'a>,
    pub(super) arguments: Value<'a>,
    pub(super) state: Value<'a>,
    pub(super) items: Vec<Value<'a>>,
    /// Keys and values in turn.
    pub(super) entries: Vec<Value<'a>>,
}

#[derive(Debug)]
pub(super) struct Pickle<'a> {
    pub(super) nodes: Vec<Node<'a>>,
    pub(super) root: Value<'a>,
    /// How many bytes it took.
    pub(super) len: usize,
}

impl<'a> Pickle<'a> {
    /// Reads the pickle that `bytes` start with. `Truncated` counts from their start.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Problem> {
        let mut parser = Parser { bytes, ..Parser::default() };
        for _ in 0..MAX_INSTRUCTIONS {
            match parser.number::<1>()?.to_le_bytes()[0] {
                b'.' => {
                    return Ok(Self { root: parser.pop()?, nodes: parser.nodes, len: parser.at });
                }
                code => parser.step(code)?,
            }
        }
        Err(Problem::OverLimit { what: "instructions in its pickle", limit: MAX_INSTRUCTIONS })
    }

    pub(super) fn node(&self, value: Value<'a>) -> Option<&Node<'a>> {
        if let Value::Node(at) = value { self.nodes.get(at) } else { None }
    }

    pub(super) fn sequence(&self, value: Value<'a>) -> Option<&[Value<'a>]> {
        if let Node::Sequence(items) = self.node(value)? { Some(items) } else { None }
    }

    pub(super) fn global(&self, value: Value<'a>) -> Option<(&'a [u8], &'a [u8])> {
        if let Node::Global(module, name) = self.node(value)? { Some((module, name)) } else { None }
    }
}

#[derive(Default)]
struct Parser<'a> {
    bytes: &'a [u8],
    at: usize,
    stack: Vec<Value<'a>>,
    /// The stack's height at each mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    nodes: Vec<Node<'a>>,
}

impl<'a> Parser<'a> {
    /// One instruction of protocols 1 to 5. The comments have their names in `pickletools`.
    fn step(&mut self, code: u8) -> Result<(), Problem> {
        let value = match code {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Bool(code == 0x88), // NEWTRUE, NEWFALSE
            b'K' => Value::Int(self.number::<1>()?.cast_signed() as i64), // BININT1
            b'M' => Value::Int(self.number::<2>()?.cast_signed() as i64), // BININT2
            b'J' => signed(self.take(4)?),            // BININT
            0x8a => signed(self.counted::<1>()?),     // LONG1
            0x8b => signed(self.counted::<4>()?),     // LONG4
            b'I' | b'L' => decimal(self.line()?),     // INT, LONG
            b'G' => Value::Float(f64::from_bits((self.number::<8>()? as u64).swap_bytes())),
            0x8c | b'U' => Value::Text(self.counted::<1>()?), // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => Value::Text(self.counted::<4>()?), // BINUNICODE, BINSTRING
            0x8d => Value::Text(self.counted::<8>()?),        // BINUNICODE8
            b'C' => self.counted::<1>().map(|_| Value::Other)?, // SHORT_BINBYTES
            b'B' => self.counted::<4>().map(|_| Value::Other)?, // BINBYTES
            0x8e | 0x96 => self.counted::<8>().map(|_| Value::Other)?, // BINBYTES8, BYTEARRAY8
            b'2' => self.top()?,                              // DUP
            b'h' => self.recall::<1>()?,                      // BINGET
            b'j' => self.recall::<4>()?,                      // LONG_BINGET
            _ => match self.node(code)? {
                Some(node) => {
                    self.nodes.push(node);
                    Value::Node(self.nodes.len() - 1)
                }
                None => return self.change(code),
            },
        };
        self.stack.push(value);
        Ok(())
    }

    /// The instructions that make a node.
    fn node(&mut self, code: u8) -> Result<Option<Node<'a>>, Problem> {
        Ok(Some(match code {
            b')' | b']' | 0x8f => Node::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Node::Sequence(self.pop_many(usize::from(code - 0x84))?), // TUPLE1 to 3
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_marked()?), // TUPLE, LIST, FROZENSET
            b'}' => Node::Dict(Vec::new()),                   // EMPTY_DICT
            b'd' => Node::Dict(self.pop_marked_pairs()?),     // DICT
            b'Q' => Node::Persistent(self.pop()?),            // BINPERSID
            b'c' => Node::Global(self.line()?, self.line()?), // GLOBAL
            // STACK_GLOBAL
            0x93 => match self.pop_many(2)?[..] {
                [Value::Text(module), Value::Text(name)] => Node::Global(module, name),
                _ => return Err(self.broken("names a class by something other than text")),
            },
            // REDUCE, NEWOBJ, and NEWOBJ_EX with its keywords
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_many(if code == 0x92 { 3 } else { 2 })?;
                let (function, arguments, state) = (parts[0], parts[1], Value::None);
                let (items, entries) = (Vec::new(), Vec::new());
                Node::Call(Box::new(Call { function, arguments, state, items, entries }))
            }
            _ => return Ok(None),
        }))
    }

    /// The instructions that push nothing.
    fn change(&mut self, code: u8) -> Result<(), Problem> {
        match code {
            0x80 => self.take(1).map(drop)?, // PROTO
            0x95 => self.take(8).map(drop)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() != Some(&self.stack.len()) => self.pop().map(drop)?, // POP
            b'0' | b'1' => self.pop_marked().map(drop)?, // POP_MARK
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match code {
                    b'q' => self.number::<1>()?,
                    b'r' => self.number::<4>()?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, self.top()?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let more = if code == b'a' { self.pop_many(1) } else { self.pop_marked() }?;
                match self.top_node() {
                    Some(Node::Sequence(items)) => items.extend(more),
                    Some(Node::Call(call)) => call.items.extend(more),
                    _ => return Err(self.broken("appends to something that is no list")),
                }
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let more = if code == b's' { self.pop_many(2) } else { self.pop_marked_pairs() }?;
                match self.top_node() {
                    Some(Node::Dict(entries)) => entries.extend(more),
                    Some(Node::Call(call)) => call.entries.extend(more),
                    _ => return Err(self.broken("sets a key of something that is no dict")),
                }
            }
            // BUILD
            b'b' => match (self.pop()?, self.top_node()) {
                (state, Some(Node::Call(call))) => call.state = state,
                _ => return Err(self.broken("sets the state of something that is no object")),
            },
            _ => return Err(self.broken(&format!("has the unknown instruction {code:#04x}"))),
        }
        Ok(())
    }

    fn broken(&self, how: &str) -> Problem {
        bad(format!("its pickle {how}, before byte {}", self.at))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Problem> {
        let end = self.at.saturating_add(len);
        let Some(taken) = self.bytes.get(self.at..end) else {
            return Err(Problem::Truncated { len: self.bytes.len() as u64, needed: end as u64 });
        };
        self.at = end;
        Ok(taken)
    }

    /// An unsigned number of `N` bytes.
    fn number<const N: usize>(&mut self) -> Result<usize, Problem> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(usize::from_le_bytes(bytes))
    }

    /// A length of `N` bytes, and that many more.
    fn counted<const N: usize>(&mut self) -> Result<&'a [u8], Problem> {
        let len = self.number::<N>()?;
        self.take(len)
    }

    fn line(&mut self) -> Result<&'a [u8], Problem> {
        let len = self.bytes[self.at..].iter().take_while(|&&byte| byte != b'\n').count();
        Ok(&self.take(len + 1)?[..len])
    }

    fn recall<const N: usize>(&mut self) -> Result<Value<'a>, Problem> {
        let key = self.number::<N>()?;
        self.memo.get(&key).copied().ok_or_else(|| self.broken("refers to an object that it lacks"))
    }

    /// Where the top `count` values start. A mark hides those below it.
    fn below(&self, count: usize) -> Result<usize, Problem> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        start.ok_or_else(|| self.broken("takes more from its stack than is there"))
    }

    fn top(&self) -> Result<Value<'a>, Problem> {
        Ok(self.stack[self.below(1)?])
    }

    fn top_node(&mut self) -> Option<&mut Node<'a>> {
        if let Ok(Value::Node(at)) = self.top() { self.nodes.get_mut(at) } else { None }
    }

    fn pop(&mut self) -> Result<Value<'a>, Problem> {
        Ok(self.stack.remove(self.below(1)?))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Value<'a>>, Problem> {
        Ok(self.stack.drain(self.below(count)?..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value<'a>>, Problem> {
        let mark = self.marks.pop().ok_or_else(|| self.broken("lacks a mark"))?;
        Ok(self.stack.drain(mark..).collect())
    }

    fn pop_marked_pairs(&mut self) -> Result<Vec<Value<'a>>, Problem> {
        let values = Some(self.pop_marked()?).filter(|it| it.len().is_multiple_of(2));
        values.ok_or_else(|| self.broken("has a key without a value"))
    }
}

/// A little-endian number in two's complement.
fn signed(bytes: &[u8]) -> Value<'static> {
    let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Value::Other };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(wide))
}

fn decimal(line: &[u8]) -> Value<'static> {
    match str::from_utf8(line).unwrap_or_default() {
        truth @ ("00" | "01") => Value::Bool(truth == "01"),
        digits => digits.trim_end_matches('L').parse().map_or(Value::Other, Value::Int),
    }
}
