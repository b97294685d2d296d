//! What surrounds a task's command on a cluster: its container, and its scratch folder.

use minicbor::{Decode, Encode};

use super::template::Template;
use crate::Bytes;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Container {
    /// A file or a folder. A relative one starts where the job was submitted.
    #[n(0)]
    pub image: Template,
    #[n(1)]
    pub arguments: Vec<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Scratch {
    /// Each with whether several tasks have the same, and so share one copy on a node.
    #[n(0)]
    pub inputs: Vec<(Template, bool)>,
    /// Each a pattern, and the folder to which its matches go.
    #[n(1)]
    pub outputs: Vec<(Template, Template)>,
}

impl Scratch {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let outputs = self.outputs.iter().flat_map(|(pattern, folder)| [pattern, folder]);
        self.inputs.iter().map(|(path, _)| path).chain(outputs)
    }
}
