//! Makes names unique. A file may repeat a node's name, and subgraphs and inlined functions may
//! repeat a value's name.

use rustc_hash::FxHashMap;

use crate::{Graph, Model};

/// Each name in use, with the last suffix number given to a repeat of it.
#[derive(Default)]
struct Names(FxHashMap<String, usize>);

impl Names {
    fn claim(&mut self, name: &mut String) {
        let wanted = name.clone();
        while self.0.contains_key(name) {
            let count = self.0.get_mut(&wanted).expect("it was taken first");
            *count += 1;
            *name = format!("{wanted}~{count}");
        }
        self.0.insert(name.clone(), 1);
    }

    fn claim_nodes(&mut self, graph: &mut Graph) {
        graph.nodes.iter_mut().for_each(|node| self.claim(&mut node.name));
        graph
            .nodes
            .iter_mut()
            .flat_map(|node| node.subgraphs_mut())
            .for_each(|graph| self.claim_nodes(graph));
    }
}

impl Model {
    /// Appends `~2`, `~3` and so on to repeated names of nodes.
    pub fn make_node_names_unique(&mut self) {
        Names::default().claim_nodes(&mut self.graph);
    }

    /// The same for values too. Inputs and outputs keep their names.
    pub fn make_names_unique(&mut self) {
        self.make_node_names_unique();
        let (mut names, mut is_done) = (Names::default(), vec![false; self.values.len()]);
        let ports = self.graph.inputs.iter().chain(&self.graph.outputs).map(|id| id.index());
        for index in ports.chain(0..self.values.len()) {
            if !std::mem::replace(&mut is_done[index], true) {
                names.claim(&mut self.values[index].name);
            }
        }
    }
}

/// A name without the `~2`, `~3` and so on that tells its repeats apart.
pub fn original_name(name: &str) -> &str {
    let repeat = name.rsplit_once('~').filter(|(_, number)| number.parse::<usize>().is_ok());
    repeat.map_or(name, |(original, _)| original)
}
