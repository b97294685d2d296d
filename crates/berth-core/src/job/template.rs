//! Text with placeholders, after the client has found them.

use minicbor::{Decode, Encode};

use super::filter::Filter;
use crate::Bytes;

/// What a placeholder stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Value {
    #[n(0)]
    Entry,
    #[n(1)]
    Task,
    #[n(2)]
    Job,
    #[n(3)]
    Attempt,
    #[n(4)]
    Column(#[n(0)] u32),
    #[n(5)]
    Filtered(#[n(0)] Operand, #[n(1)] Filter),
    /// Only in [`super::Program::rank_files`].
    #[n(6)]
    Rank,
    /// The attempt's number, counted from 0. This and those below have no name in Berth's own options.
    #[n(30)]
    EarlierAttempts,
    /// As a comma list.
    #[n(31)]
    Cpus,
    #[n(32)]
    Gpus,
    /// The named items that it holds of a custom resource, by that one's position among them.
    #[n(33)]
    Items(#[n(0)] u32),
}

/// The values that take a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Operand {
    #[n(0)]
    Entry,
    #[n(1)]
    Task,
    #[n(2)]
    Job,
    #[n(3)]
    Attempt,
    #[n(4)]
    Column(#[n(0)] u32),
}

impl Value {
    pub fn through(self, filter: Filter) -> Option<Self> {
        let operand = match self {
            Self::Entry => Operand::Entry,
            Self::Task => Operand::Task,
            Self::Job => Operand::Job,
            Self::Attempt => Operand::Attempt,
            Self::Column(column) => Operand::Column(column),
            _ => return None,
        };
        Some(Self::Filtered(operand, filter))
    }

    /// Without its filter.
    pub fn bare(self) -> Self {
        match self {
            Self::Filtered(Operand::Entry, _) => Self::Entry,
            Self::Filtered(Operand::Task, _) => Self::Task,
            Self::Filtered(Operand::Job, _) => Self::Job,
            Self::Filtered(Operand::Attempt, _) => Self::Attempt,
            Self::Filtered(Operand::Column(column), _) => Self::Column(column),
            other => other,
        }
    }

    pub fn filter(self) -> Option<Filter> {
        if let Self::Filtered(_, filter) = self { Some(filter) } else { None }
    }

    /// As it is written, among columns of these names.
    pub fn spelled(self, columns: &[Bytes]) -> Vec<u8> {
        let name: Vec<u8> = match self.bare() {
            Self::Entry | Self::Filtered(..) => "".into(),
            Self::Task => "task".into(),
            Self::Job => "job".into(),
            Self::Attempt => "attempt".into(),
            Self::Rank => "rank".into(),
            Self::EarlierAttempts => "attempt - 1".into(),
            Self::Cpus => "cpus".into(),
            Self::Gpus => "gpus".into(),
            Self::Items(_) => "items".into(),
            // Format 1 did not keep the names.
            Self::Column(column) => {
                columns.get(column as usize).map_or(format!("#{}", column + 1).into(), |name| name.to_vec())
            }
        };
        let filter = self.filter().map(|filter| format!(":{filter}")).unwrap_or_default();
        [b"{", &name[..], filter.as_bytes(), b"}"].concat()
    }

    /// The variable in which it reaches shell code. Berth's own numbers need none: they are harmless anywhere.
    pub fn shell_variable(self) -> Option<String> {
        match self {
            Self::Entry => Some("BERTH_ENTRY".into()),
            Self::Column(column) => Some(format!("BERTH_FIELD_{}", column + 1)),
            Self::Filtered(_, filter) => {
                Some(format!("{}_{}", self.bare().shell_variable()?, filter.to_string().to_uppercase()))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Piece {
    #[n(0)]
    Text(#[n(0)] Bytes),
    #[n(1)]
    Value(#[n(0)] Value),
    /// A value in shell arithmetic, which would evaluate anything but a number as code.
    #[n(2)]
    Integer(#[n(0)] Value),
    /// A shell command that sets the value's variable, for a shell that may not inherit ours.
    #[n(3)]
    Export(#[n(0)] Value),
    /// In shell code, one word for each entry of a batch. Each is a reference to a variable of its own.
    #[n(4)]
    Each(#[n(0)] Value),
}

/// The command of a [`Piece::Export`]. All but letters and digits is spelled in octal, so the value
/// cannot become code, whatever quotes this ends up in.
pub(super) fn export(name: &str, value: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_./+:,@=".contains(byte);
    if value.iter().all(|byte| is_plain(byte) || *byte == b'-') {
        return format!("export {name}={}; ", String::from_utf8_lossy(value));
    }
    let spelled = value
        .iter()
        .map(|byte| if is_plain(byte) { char::from(*byte).into() } else { format!("\\{byte:03o}") });
    // The `x` keeps newlines at the end from being dropped.
    format!(
        "{name}=$(printf \"{}x\"); export {name}=\"${{{name}%x}}\"; ",
        String::from_iter::<Vec<String>>(spelled.collect())
    )
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
#[cbor(transparent)]
pub struct Template(#[n(0)] pub Vec<Piece>);

impl Template {
    pub fn literal(text: impl AsRef<[u8]>) -> Self {
        let mut template = Self::default();
        template.push_text(text.as_ref());
        template
    }

    pub fn value(value: Value) -> Self {
        Self(vec![Piece::Value(value)])
    }

    pub fn push_text(&mut self, text: &[u8]) {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.extend_from_slice(text),
            _ => self.0.push(Piece::Text(text.to_vec().into())),
        }
    }

    pub fn extend(&mut self, pieces: impl IntoIterator<Item = Piece>) {
        for piece in pieces {
            match piece {
                Piece::Text(text) => self.push_text(&text),
                other => self.0.push(other),
            }
        }
    }

    /// The text, if it is the same for every task.
    pub fn as_literal(&self) -> Option<&[u8]> {
        match &self.0[..] {
            [] => Some(&[]),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// With its placeholders, as they were written.
    pub fn spelled(&self, columns: &[Bytes]) -> Vec<u8> {
        let piece = |piece: &Piece| match piece {
            Piece::Text(text) => text.to_vec(),
            Piece::Export(_) => Vec::new(),
            Piece::Value(value) | Piece::Integer(value) | Piece::Each(value) => value.spelled(columns),
        };
        self.0.iter().flat_map(piece).collect()
    }

    pub fn values(&self) -> impl Iterator<Item = Value> + '_ {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Text(_) => None,
            Piece::Value(value) | Piece::Integer(value) | Piece::Export(value) | Piece::Each(value) => {
                Some(*value)
            }
        })
    }
}
