//! What is known of a task before it runs, as numbers.

/// One thing in which a step's tasks may differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Aspect {
    /// As users are told of it: `{rate}`, "the size of its input". Several may have the same.
    pub name: String,
    pub kind: AspectKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AspectKind {
    /// A digest of text. It is only ever equal to another, or not.
    Label,
    Number,
    /// The task's id.
    Id,
}

/// A value for each of its step's aspects. NaN where the task has none.
pub type Traits = std::sync::Arc<[f32]>;
