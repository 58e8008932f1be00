//! Nodes that a user picks, by name or by kind.

use std::collections::{BTreeSet, HashSet};

use crate::{Graph, Node, OpKinds, original_name};

#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub names: BTreeSet<String>,
    /// Operators, and families of them.
    pub kinds: Vec<String>,
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.kinds.is_empty()
    }

    pub fn matches(&self, node: &Node) -> bool {
        let is_of = |kind: &String| {
            OpKinds::global().find(kind).is_some_and(|kind| node.kind.derives_from(kind))
        };
        self.names.contains(&node.name)
            || self.names.contains(original_name(&node.name))
            || self.kinds.iter().any(is_of)
    }

    /// A misspelt name would otherwise pick nothing. `purpose` ends the message.
    pub fn check(&self, graph: &Graph, purpose: &str) -> Result<(), String> {
        let known: HashSet<_> =
            graph.nodes.iter().flat_map(Node::with_inner_nodes).map(|node| &node.name).collect();
        if let Some(name) = self.names.iter().find(|name| !known.contains(name)) {
            return Err(format!("the model has no node `{name}` to {purpose}"));
        }
        match self.kinds.iter().find(|kind| OpKinds::global().find(kind).is_none()) {
            Some(kind) => {
                Err(format!("`{kind}` is no operator and no family; `trtforge ops` lists both"))
            }
            None => Ok(()),
        }
    }
}
