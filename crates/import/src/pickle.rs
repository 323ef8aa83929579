//! Python's pickles, protocols 0 to 5, as data. A call is recorded and never made.
//!
//! Values refer to each other by index, so that sharing, cycles and depth cost nothing.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};

const MAX_OPERATIONS: usize = 4_000_000;
const MAX_LINE_BYTES: u64 = 64 << 20;
const CUT_SHORT: &str = "the pickle is cut short";
const MALFORMED: &str = "the pickle is malformed";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(usize);

pub enum Value {
    Integer(i64),
    Text(String),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    /// The `module.name` of a class or function.
    Global(String),
    /// With the items that were then put into its result, as into an `OrderedDict`.
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
    },
    /// Something that is stored outside the pickle.
    Persistent(Id),
    /// A value that no reader here looks into, by its kind.
    Other(&'static str),
}

pub struct Pickle {
    values: Vec<Value>,
    pub root: Id,
}

impl std::ops::Index<Id> for Pickle {
    type Output = Value;

    fn index(&self, id: Id) -> &Value {
        &self.values[id.0]
    }
}

impl Pickle {
    /// Reads up to the pickle's end, and no further.
    pub fn read(input: impl BufRead) -> Result<Self> {
        let mut unpickler =
            Unpickler { input, values: vec![], stack: vec![], marks: vec![], memo: HashMap::new() };
        for _ in 0..MAX_OPERATIONS {
            match unpickler.unsigned(1)? as u8 {
                b'.' => {
                    let root = unpickler.pop()?;
                    return Ok(Self { values: unpickler.values, root });
                }
                opcode => unpickler.execute(opcode)?,
            }
        }
        bail!("the pickle has over {MAX_OPERATIONS} parts")
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) | Value::Global(text) = &self[id] { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Value::Integer(number) = self[id] { number.try_into().ok() } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(items) = &self[id] { Some(items) } else { None }
    }

    /// The items with text for a key; none unless `id` is a dictionary.
    pub fn items(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        let items = match &self[id] {
            Value::Dictionary(items) | Value::Call { items, .. } => &items[..],
            _ => &[],
        };
        items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    /// The descriptions of everything that is stored outside the pickle.
    pub fn persistent(&self) -> impl Iterator<Item = Id> {
        self.values.iter().filter_map(|value| match value {
            Value::Persistent(description) => Some(*description),
            _ => None,
        })
    }

    /// The classes and functions that it names.
    pub fn globals(&self) -> impl Iterator<Item = &str> {
        self.values.iter().filter_map(|value| match value {
            Value::Global(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The root, if it is a string.
    pub fn into_text(mut self) -> Result<String> {
        let kind = match self.values.swap_remove(self.root.0) {
            Value::Text(text) => return Ok(text),
            Value::Integer(_) => "a number",
            Value::Sequence(_) => "a list",
            Value::Dictionary(_) => "a dict",
            Value::Global(_) | Value::Call { .. } | Value::Persistent(_) => "a Python object",
            Value::Other(kind) => kind,
        };
        bail!("it holds {kind}, and each value must be a pickled str")
    }
}

/// The stack machine that a pickle is a program for.
struct Unpickler<R> {
    input: R,
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Unpickler<R> {
    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context(MALFORMED)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context(MALFORMED)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(MALFORMED)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.context(MALFORMED)?)
    }

    /// Puts values into the container at the top of the stack.
    fn fill(&mut self, added: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        match &mut self.values[top.0] {
            Value::Sequence(items) | Value::Dictionary(items) | Value::Call { items, .. } => {
                items.extend(added)
            }
            _ => bail!(MALFORMED),
        }
        Ok(())
    }

    fn call(&mut self) -> Result<Value> {
        let arguments = self.pop()?;
        let function = self.pop()?;
        Ok(Value::Call { function, arguments, items: Vec::new() })
    }

    fn global(&mut self) -> Result<Value> {
        let name = self.pop()?;
        let module = self.pop()?;
        match (&self.values[module.0], &self.values[name.0]) {
            // The limit keeps one long name from being copied many times.
            (Value::Text(module), Value::Text(name)) if module.len() + name.len() <= 256 => {
                Ok(Value::Global(format!("{module}.{name}")))
            }
            _ => bail!(MALFORMED),
        }
    }

    /// The operations that make no new value.
    fn execute(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => ensure!(self.unsigned(1)? <= 5, "the pickle's protocol is newer than 5"),
            0x95 => _ = self.unsigned(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // An object's state, which `b` would set, is never needed.
            b'0' | b'b' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'2' => self.stack.push(self.top()?),
            b'a' => self.pop_many(1).and_then(|item| self.fill(item))?,
            b's' => self.pop_many(2).and_then(|pair| self.fill(pair))?,
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.fill(items))?,
            b'p' | b'q' | b'r' | 0x94 => {
                let key = self.memo_key(opcode)?;
                self.memo.insert(key, self.top()?);
            }
            b'g' | b'h' | b'j' => {
                let key = self.memo_key(opcode)?;
                self.stack.push(*self.memo.get(&key).context(MALFORMED)?);
            }
            _ => {
                let value = self.value(opcode)?;
                self.stack.push(Id(self.values.len()));
                self.values.push(value);
            }
        }
        Ok(())
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u64> {
        match opcode {
            b'p' | b'g' => self.text_line()?.parse().context(MALFORMED),
            b'q' | b'h' => self.unsigned(1),
            b'r' | b'j' => self.unsigned(4),
            _ => Ok(self.memo.len() as u64),
        }
    }

    fn value(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            b'J' => Value::Integer((self.unsigned(4)? as i32).into()),
            0x8a => long(&self.counted(1)?),
            0x8b => long(&self.counted(4)?),
            // `U` and `T` are Python 2's `str`.
            0x8c | b'U' => Value::Text(utf8(self.counted(1)?)?),
            b'X' | b'T' => Value::Text(utf8(self.counted(4)?)?),
            0x8d => Value::Text(utf8(self.counted(8)?)?),
            b'V' => Value::Text(unescape(&self.line()?).context("its text is not Unicode")?),
            b')' | b']' | 0x8f => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.pop_many((opcode - 0x84).into())?),
            b't' | b'l' | 0x91 => Value::Sequence(self.pop_to_mark()?),
            b'}' => Value::Dictionary(Vec::new()),
            b'd' => Value::Dictionary(self.pop_to_mark()?),
            b'c' => Value::Global(format!("{}.{}", self.text_line()?, self.text_line()?)),
            0x93 => self.global()?,
            b'R' | 0x81 => self.call()?,
            0x92 => self.pop().and_then(|_keywords| self.call())?,
            b'Q' => Value::Persistent(self.pop()?),
            _ => Value::Other(self.skip(opcode)?),
        })
    }

    /// Passes over a value, and names its kind.
    fn skip(&mut self, opcode: u8) -> Result<&'static str> {
        match opcode {
            b'N' => Ok("None"),
            0x88 | 0x89 => Ok("a bool"),
            b'G' => self.unsigned(8).map(|_| "a number"),
            b'F' | b'I' | b'L' => self.line().map(|_| "a number"),
            b'S' => self.line().map(|_| "bytes"),
            b'C' => self.counted(1).map(|_| "bytes"),
            b'B' => self.counted(4).map(|_| "bytes"),
            0x8e | 0x96 => self.counted(8).map(|_| "bytes"),
            _ => bail!("it is not a pickle of plain data (opcode {opcode:#04x})"),
        }
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).context(CUT_SHORT)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes after their count. Memory grows with what is there, not with what is claimed.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let count = self.unsigned(width)?;
        let mut bytes = Vec::with_capacity(count.min(1 << 16) as usize);
        self.input.by_ref().take(count).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == count, CUT_SHORT);
        Ok(bytes)
    }

    fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        self.input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!(line.pop() == Some(b'\n'), CUT_SHORT);
        Ok(line)
    }

    fn text_line(&mut self) -> Result<String> {
        utf8(self.line()?)
    }
}

fn utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).context("its text is not UTF-8")
}

fn long(bytes: &[u8]) -> Value {
    let is_negative = bytes.last().is_some_and(|last| *last >= 0x80);
    let mut extended = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = extended.get_mut(..bytes.len()) else { return Value::Other("a number") };
    low.copy_from_slice(bytes);
    Value::Integer(i64::from_le_bytes(extended))
}

/// Python's `raw-unicode-escape`: Latin-1, with `\uXXXX` and `\UXXXXXXXX`.
fn unescape(mut bytes: &[u8]) -> Option<String> {
    let mut text = String::new();
    while let Some(&byte) = bytes.split_off_first() {
        let digits = match (byte, bytes.first()) {
            (b'\\', Some(b'u')) => 4,
            (b'\\', Some(b'U')) => 8,
            _ => {
                text.push(byte.into());
                continue;
            }
        };
        let hex = str::from_utf8(&bytes.split_off(..=digits)?[1..]).ok()?;
        text.push(char::from_u32(u32::from_str_radix(hex, 16).ok()?)?);
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn depth_and_claimed_sizes_cost_nothing() {
        let nested = [&b")"[..], &[0x85; 200_000], b"."].concat();
        assert_eq!(Pickle::read(&nested[..]).unwrap().values.len(), 200_001);
        let claim = b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7ftext.";
        assert_eq!(Pickle::read(&claim[..]).err().unwrap().to_string(), CUT_SHORT);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_opcodes_give_an_error_or_at_most_a_value_each(
            opcodes in prop::collection::vec(
                prop_oneof![
                    8 => prop::sample::select(&b"()]}N012absehqtdRQVK\n\0\x85\x86\x8c\x93\x94"[..]),
                    1 => any::<u8>(),
                ],
                0..24,
            ),
        ) {
            if let Ok(pickle) = Pickle::read(&[b")", &opcodes[..], b"."].concat()[..]) {
                prop_assert!(pickle.values.len() <= opcodes.len() + 1);
            }
        }
    }
}
