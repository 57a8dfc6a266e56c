//! Finds and signals all processes of an attempt: its process groups, whatever bears its mark,
//! and the descendants of those.

use super::wire::Mark;
use crate::os::{self, Process};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use std::collections::{HashMap, HashSet};

#[derive(Clone, Debug)]
pub struct Tree {
    pub mark: Mark,
    /// The command's own group first.
    pub groups: Vec<i32>,
}

pub fn signal_group(group: i32, signal: Signal) {
    // To `kill`, the group 1 means every process.
    let _ = Pid::from_raw(group)
        .filter(|group| !group.is_init())
        .map(|group| kill_process_group(group, signal));
}

pub fn group_is_empty(group: i32) -> bool {
    Pid::from_raw(group).is_none_or(|group| test_kill_process_group(group) == Err(Errno::SRCH))
}

/// Sends each tree its signal, if it has one, and says for each whether it is gone.
pub fn sweep(trees: &mut [(Tree, Option<Signal>)]) -> Vec<bool> {
    // Reading the process table takes time, which a kill may not have.
    for (tree, _) in trees.iter().filter(|(_, signal)| *signal == Some(Signal::KILL)) {
        tree.groups.iter().for_each(|&group| signal_group(group, Signal::KILL));
    }
    let table = Table::read();
    let sweep_one = |(tree, signal): &mut (Tree, Option<Signal>)| {
        let members = table.members(tree);
        // `su` and `sudo` reset the mark. Their groups are remembered for when their parents are gone.
        let led = members
            .iter()
            .filter(|process| process.pid == process.group)
            .map(|process| process.group);
        let mut new_groups: Vec<i32> = led.filter(|group| !tree.groups.contains(group)).collect();
        tree.groups.retain(|&group| !group_is_empty(group));
        tree.groups.append(&mut new_groups);
        if let Some(signal) = *signal {
            tree.groups.iter().for_each(|&group| signal_group(group, signal));
            for process in members.iter().filter(|process| !tree.groups.contains(&process.group)) {
                let _ = Pid::from_raw(process.pid).map(|pid| kill_process(pid, signal));
            }
        }
        if table.processes.is_empty() { tree.groups.is_empty() } else { members.is_empty() }
    };
    trees.iter_mut().map(sweep_one).collect()
}

#[derive(PartialEq, Eq, Hash)]
enum Tie {
    Mark(Mark),
    Group(i32),
    Parent(i32),
}

struct Table {
    processes: Vec<Process>,
    by_tie: HashMap<Tie, Vec<usize>>,
}

impl Table {
    fn read() -> Table {
        let processes = os::processes();
        let mut by_tie: HashMap<Tie, Vec<usize>> = HashMap::new();
        for (index, process) in processes.iter().enumerate() {
            // The guardian bears the mark of whatever it is spawning.
            let mark =
                process.mark.filter(|_| process.pid as u32 != std::process::id()).map(Tie::Mark);
            for tie in
                [Tie::Group(process.group), Tie::Parent(process.parent)].into_iter().chain(mark)
            {
                by_tie.entry(tie).or_default().push(index);
            }
        }
        Table { processes, by_tie }
    }

    fn members(&self, tree: &Tree) -> Vec<&Process> {
        let mut ties: Vec<Tie> =
            tree.groups.iter().copied().map(Tie::Group).chain([Tie::Mark(tree.mark)]).collect();
        let mut found = HashSet::new();
        while let Some(tie) = ties.pop() {
            let new =
                self.by_tie.get(&tie).into_iter().flatten().filter(|&&index| found.insert(index));
            ties.extend(new.map(|&index| Tie::Parent(self.processes[index].pid)));
        }
        found.into_iter().map(|index| &self.processes[index]).collect()
    }
}
