//! The blocks that ranks have asked for and the cache lacks.

use std::collections::{HashMap, HashSet, VecDeque};

use coord_proto::wire::BlockKey;
use coord_proto::wire::from_worker::Message;

/// Few, so that no command waits long behind blocks on their way.
const MAX_IN_FLIGHT: usize = 16;
/// Blocks that are needed later leave most of the link to the others.
const MAX_IN_FLIGHT_FOR_LATER: usize = 4;

#[derive(Default)]
pub struct Fetches {
    /// The slots that wait for each block.
    waiting: HashMap<BlockKey, Vec<u32>>,
    urgent: VecDeque<BlockKey>,
    later: VecDeque<BlockKey>,
    in_later: HashSet<BlockKey>,
    in_flight: HashSet<BlockKey>,
}

impl Fetches {
    pub fn want(&mut self, key: BlockKey, slot: u32) {
        let waiting = self.waiting.entry(key).or_default();
        if waiting.is_empty() {
            self.urgent.push_back(key);
        }
        waiting.push(slot);
    }

    pub fn want_later(&mut self, key: BlockKey) {
        if self.in_later.insert(key) {
            self.later.push_back(key);
        }
    }

    /// The next request to send, if there is room for one.
    pub fn next_request(&mut self) -> Option<Message> {
        while self.in_flight.len() < MAX_IN_FLIGHT
            && let Some(key) = self.urgent.pop_front()
        {
            if self.waiting.contains_key(&key) && self.in_flight.insert(key) {
                return Some(Message::BlockWanted(key));
            }
        }
        while self.in_flight.len() < MAX_IN_FLIGHT_FOR_LATER
            && let Some(key) = self.later.pop_front()
        {
            if self.in_later.remove(&key) && self.in_flight.insert(key) {
                return Some(Message::BlockWantedLater(key));
            }
        }
        None
    }

    /// Returns the slots that waited for it.
    pub fn arrived(&mut self, key: BlockKey) -> Vec<u32> {
        self.in_flight.remove(&key);
        self.in_later.remove(&key);
        self.waiting.remove(&key).unwrap_or_default()
    }

    /// A block for later could not be read. If it is needed by now, it is asked for in earnest.
    pub fn declined(&mut self, key: BlockKey) {
        self.in_flight.remove(&key);
        self.urgent.push_front(key);
    }

    /// The requests on their way were lost with the connection.
    pub fn ask_again(&mut self) {
        self.later.extend(self.in_flight.iter().filter(|key| self.in_later.insert(**key)));
        self.in_flight.clear();
        self.urgent = self.waiting.keys().copied().collect();
    }
}
