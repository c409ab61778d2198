//! Finds the tensors and plain values in a pickle's graph, and names each by its path. Pure.

use std::collections::BTreeMap;

use super::{
    Problem,
    pickle::{Call, Node, Pickle, Value},
    tensor::{self, Placed},
};
use crate::MetadataValue;

const MAX_DEPTH: u64 = 200;
/// A small pickle that refers to its parts again and again stands for a huge tree. So the walk
/// counts the bytes that it would take to write the tree out, and stops at a multiple of the pickle's.
const EXPANSION: u64 = 64;
const LEAST_BUDGET: u64 = 4 << 20;
const MOST_BUDGET: u64 = 256 << 20;
/// What a value counts for, besides its text.
const VALUE_COST: usize = 32;

/// Where training scripts put the model's state dict, beside the optimizer's and others.
const WRAPPERS: [&str; 6] =
    ["state_dict", "model_state_dict", "model_state", "model", "module", "params"];
/// An `nn.Module` keeps these in dicts that its state dict doesn't name.
const MODULE_PARTS: [&[u8]; 3] = [b"_parameters", b"_buffers", b"_modules"];

#[derive(Default)]
pub(super) struct Found<'a> {
    pub(super) tensors: Vec<Placed<'a>>,
    pub(super) metadata: BTreeMap<String, MetadataValue>,
    pub(super) state_dict_prefix: String,
}

pub(super) fn walk<'a>(pickle: &Pickle<'a>) -> Result<Found<'a>, Problem> {
    let budget = (pickle.len as u64 * EXPANSION).clamp(LEAST_BUDGET, MOST_BUDGET);
    let mut walk = Walk {
        pickle,
        found: Found::default(),
        path: String::new(),
        visits: vec![Visit::Open; pickle.nodes.len()],
        depth: 0,
        in_object: false,
        spent: 0,
        budget,
    };
    walk.value(pickle.root)?;
    walk.found.state_dict_prefix = walk.state_dict_prefix();
    Ok(walk.found)
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Open,
    /// To come to it again is a cycle, such as an object's link to its parent.
    UnderWay,
    HadNoTensors,
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    found: Found<'a>,
    /// The keys down to here, each followed by a dot.
    path: String,
    visits: Vec<Visit>,
    depth: u64,
    /// Only its class knows what an object's attributes mean, so they aren't metadata.
    in_object: bool,
    spent: u64,
    budget: u64,
}

impl<'p, 'a> Walk<'p, 'a> {
    fn spend(&mut self, text: usize) -> Result<(), Problem> {
        self.spent += (VALUE_COST + text) as u64;
        if self.spent > self.budget {
            let what = "bytes of names and values once its pickle's references are followed";
            return Err(Problem::OverLimit { what, limit: self.budget });
        }
        Ok(())
    }

    fn name(&self) -> &str {
        self.path.strip_suffix('.').unwrap_or_default()
    }

    fn value(&mut self, value: Value<'a>) -> Result<(), Problem> {
        self.spend(0)?;
        let Value::Node(at) = value else {
            return if self.in_object { Ok(()) } else { self.note(value) };
        };
        match self.visits[at] {
            Visit::UnderWay => return Ok(()),
            Visit::HadNoTensors if self.in_object => return Ok(()),
            _ if self.depth == MAX_DEPTH => {
                return Err(Problem::OverLimit { what: "levels of nesting", limit: MAX_DEPTH });
            }
            _ => {}
        }
        let before = self.found.tensors.len();
        (self.visits[at], self.depth) = (Visit::UnderWay, self.depth + 1);
        match &self.pickle.nodes[at] {
            Node::Sequence(items) => self.items(items)?,
            Node::Dict(entries) => self.entries(entries)?,
            Node::Call(call) => self.call(call)?,
            Node::Global(..) | Node::Persistent(_) => {}
        }
        let had_none = self.found.tensors.len() == before;
        self.visits[at] = if had_none { Visit::HadNoTensors } else { Visit::Open };
        self.depth -= 1;
        Ok(())
    }

    fn plain(&mut self, value: Value<'a>) -> Result<Option<MetadataValue>, Problem> {
        self.spend(if let Value::Text(text) = value { text.len() } else { 0 })?;
        Ok(match value {
            Value::Bool(it) => Some(MetadataValue::Bool(it)),
            Value::Int(it) => Some(MetadataValue::I64(it)),
            Value::Float(it) => Some(MetadataValue::F64(it)),
            Value::Text(it) => Some(MetadataValue::of_text(it.into())),
            Value::None | Value::Other | Value::Node(_) => None,
        })
    }

    fn note(&mut self, value: Value<'a>) -> Result<(), Problem> {
        self.plain(value)?.map_or(Ok(()), |value| self.keep(value))
    }

    fn keep(&mut self, value: MetadataValue) -> Result<(), Problem> {
        self.spend(self.path.len())?;
        self.found.metadata.insert(self.name().into(), value);
        Ok(())
    }

    fn under(&mut self, key: &str, value: Value<'a>) -> Result<(), Problem> {
        self.spend(key.len())?;
        let len = self.path.len();
        self.path.extend([key, "."]);
        self.value(value)?;
        self.path.truncate(len);
        Ok(())
    }

    fn items(&mut self, items: &[Value<'a>]) -> Result<(), Problem> {
        if items.iter().all(|it| !matches!(it, Value::None | Value::Other | Value::Node(_))) {
            let array = items.iter().filter_map(|&item| self.plain(item).transpose());
            let array = MetadataValue::Array(array.collect::<Result<_, _>>()?);
            return if self.in_object { Ok(()) } else { self.keep(array) };
        }
        items.iter().enumerate().try_for_each(|(at, &item)| self.under(&at.to_string(), item))
    }

    fn entries(&mut self, entries: &[Value<'a>]) -> Result<(), Problem> {
        for (at, &[key, value]) in entries.as_chunks().0.iter().enumerate() {
            match key {
                Value::Text(key) if self.in_object && MODULE_PARTS.contains(&key) => {
                    self.value(value)
                }
                Value::Text(key) => self.under(&String::from_utf8_lossy(key), value),
                Value::Int(key) => self.under(&key.to_string(), value),
                _ => self.under(&format!("#{at}"), value),
            }?;
        }
        Ok(())
    }

    fn call(&mut self, call: &Call<'a>) -> Result<(), Problem> {
        if let Some(tensor) = tensor::of(self.pickle, call, self.name())? {
            self.spend(size_of_val(&tensor) + self.path.len() + 16 * tensor.0.shape.len())?;
            self.found.tensors.push(tensor);
            return Ok(());
        }
        // An `OrderedDict`, and every other subclass of `dict` or `list`, is filled as those are.
        self.entries(&call.entries)?;
        if !call.items.is_empty() {
            self.items(&call.items)?;
        }
        if let Some(pairs) = self.listed_pairs(call) {
            for &pair in pairs {
                self.spend(0)?;
                self.entries(self.pickle.sequence(pair).unwrap_or_default())?;
            }
            return Ok(());
        }
        let was_in_object = std::mem::replace(&mut self.in_object, true);
        self.value(call.arguments)?;
        // A subclass of `dict` may be its own `__dict__`, and then has each entry in its state too.
        if call.entries.is_empty() {
            self.value(call.state)?;
        }
        self.in_object = was_in_object;
        Ok(())
    }

    /// Python 2 gave an `OrderedDict` its entries as an argument.
    fn listed_pairs(&self, call: &Call<'a>) -> Option<&'p [Value<'a>]> {
        match (self.pickle.global(call.function)?, self.pickle.sequence(call.arguments)?) {
            ((b"collections", b"OrderedDict"), &[pairs]) => self.pickle.sequence(pairs),
            _ => None,
        }
    }

    /// Follows the usual keys for as long as they lead to something with tensors in it.
    fn state_dict_prefix(&self) -> String {
        let (mut prefix, mut value) = (String::new(), self.pickle.root);
        for _ in 0..WRAPPERS.len() {
            let entries = match self.pickle.node(value) {
                Some(Node::Dict(entries)) => entries,
                Some(Node::Call(call)) => &call.entries,
                _ => break,
            };
            let inner = WRAPPERS.iter().find_map(|wrapper| {
                let is_it = |key| matches!(key, Value::Text(key) if key == wrapper.as_bytes());
                let &[_, inner] = entries.as_chunks().0.iter().find(|[key, _]| is_it(*key))?;
                let (prefix, Value::Node(at)) = (format!("{prefix}{wrapper}."), inner) else {
                    return None;
                };
                let is_inside = |(tensor, _): &Placed<'_>| tensor.name.starts_with(&prefix);
                (self.visits[at] == Visit::Open && self.found.tensors.iter().any(is_inside))
                    .then_some((prefix, inner))
            });
            let Some(inner) = inner else { break };
            (prefix, value) = inner;
        }
        prefix
    }
}
