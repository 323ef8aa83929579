//! A stand-in for a rank's trainer: which pieces it has, and of which state.

use std::collections::BTreeMap;

use coord_coordinator::machine::MemberId;
use coord_job::{Form, Origin, PieceSet, StatePart, StateVersion};

use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    pub step: u64,
    /// A hash of all that went into the weights.
    pub bits: u64,
}

/// What a host has of states, on its disk or in its memory.
#[derive(Default)]
pub struct Stored(pub BTreeMap<StateVersion, (State, PieceSet)>);

impl Stored {
    /// Returns whether what it had under that name is of the same state.
    #[must_use]
    pub fn add(&mut self, StatePart { version, pieces }: &StatePart, state: State) -> bool {
        let (known, all) = self.0.entry(*version).or_insert((state, pieces.clone()));
        all.add(pieces);
        *known == state && state.step == version.step
    }

    pub fn parts(&self) -> Vec<StatePart> {
        self.0.iter().map(|(&version, (_, it))| StatePart { version, pieces: it.clone() }).collect()
    }

    pub fn read(&self, version: StateVersion, piece: Option<usize>) -> Option<State> {
        let (state, pieces) = self.0.get(&version)?;
        piece.is_none_or(|piece| pieces.contains(piece)).then_some(*state)
    }
}

#[derive(Default)]
pub struct Memory {
    /// That of what every rank holds.
    pub state: Option<State>,
    pub pieces: BTreeMap<usize, State>,
    pub prepared: Option<State>,
}

impl Memory {
    pub fn update(&mut self, state: State) {
        self.state = Some(state);
        self.pieces.values_mut().for_each(|piece| *piece = state);
        self.prepared = None;
    }
}

impl World {
    /// What a rank finds in its host's files, or makes from the seed.
    fn read(&self, id: MemberId, form: &Form, piece: Option<usize>) -> State {
        let host = &self.hosts[id.host as usize];
        let found = match form.origin {
            Origin::Memory => {
                form.resharding.as_ref().and_then(|it| host.backups.read(it.version, piece))
            }
            Origin::Checkpoint => host.incoming.filter(|it| it.0 == form.generation).map(|it| it.1),
            Origin::Seed | Origin::Weights => Some(State { step: 0, bits: 0 }),
        };
        self.check(found.is_some(), || {
            format!("{id:?} is to read {piece:?}, which its host lacks")
        });
        found.unwrap()
    }

    /// All that a rank does for a join without the others.
    pub fn load(&mut self, id: MemberId, rank: u32, form: &Form) {
        let mut memory = std::mem::take(&mut self.rank(id).unwrap().memory);
        let had_state = memory.state.is_some();
        memory.prepared = None;
        if form.forget {
            memory = Memory::default();
        }
        if rank == form.source && memory.state.is_none() {
            memory.state = Some(self.read(id, form, None));
            self.seen.returns_to_a_backup += usize::from(form.origin == Origin::Memory);
        }
        match &form.resharding {
            Some(resharding) if memory.state.is_some() => {
                self.load_pieces(id, rank, form, &mut memory, resharding.senders.len())
            }
            Some(_) => {}
            None => {
                self.spared_rank_lost_its_state |=
                    id.host == 0 && had_state && memory.state.is_none()
            }
        }
        self.rank(id).unwrap().memory = memory;
    }

    fn load_pieces(&self, id: MemberId, rank: u32, form: &Form, memory: &mut Memory, count: usize) {
        let Some(resharding) = &form.resharding else { return };
        for piece in 0..count {
            let is_holder = resharding.ownership.holders(piece).contains(&rank);
            match resharding.senders[piece] {
                None if !is_holder => _ = memory.pieces.remove(&piece),
                Some(sender) if sender != rank => {}
                _ => {
                    _ = memory
                        .pieces
                        .entry(piece)
                        .or_insert_with(|| self.read(id, form, Some(piece)))
                }
            }
        }
    }

    /// The ranks have met, and have the replicated `state`. Any of them may still fail, having
    /// received only some of its pieces. Returns whether all have arrived.
    pub fn transfer_pieces(&mut self, ranks: &[MemberId], form: &Form, state: State) -> bool {
        let Some(resharding) = &form.resharding else { return true };
        let count = resharding.senders.len();
        for (&id, rank) in ranks.iter().zip(0..) {
            let mut memory = std::mem::take(&mut self.rank(id).unwrap().memory);
            memory.state = Some(state);
            self.load_pieces(id, rank, form, &mut memory, count);
            self.rank(id).unwrap().memory = memory;
        }
        let sent = if self.dice.one_in(20) { self.dice.below(count) } else { count };
        for (piece, sender) in resharding.senders.iter().enumerate().take(sent) {
            let Some(sender) = sender else { continue };
            let values = self.rank(ranks[*sender as usize]).unwrap().memory.pieces[&piece];
            let holders = resharding.ownership.holders(piece);
            for (&id, rank) in ranks.iter().zip(0..) {
                let pieces = &mut self.rank(id).unwrap().memory.pieces;
                match holders.contains(&rank) {
                    true => _ = pieces.entry(piece).or_insert(values),
                    false => _ = pieces.remove(&piece),
                }
            }
        }
        sent == count
    }

    /// Every piece is with its holders, and is of this state.
    pub fn check_pieces(&mut self, ranks: &[MemberId], form: &Form, state: State) {
        let Some(ownership) = form.resharding.as_ref().map(|it| &it.ownership) else { return };
        for piece in 0..ownership.ranks.len() {
            for id in ownership.holders(piece).iter().map(|&rank| ranks[rank as usize]) {
                let found = self.rank(id).unwrap().memory.pieces.get(&piece).copied();
                self.check(found == Some(state), || {
                    format!("{id:?} has {found:?} of piece {piece}, not {state:?}")
                });
            }
        }
    }

    /// The state of these pieces, which must all be of one.
    pub fn state_to_save(&mut self, id: MemberId, part: &StatePart, held: &PieceSet) -> State {
        let host = &self.hosts[id.host as usize];
        let memory = &host.ranks[id.slot as usize].as_ref().unwrap().memory;
        let of = |piece: Option<usize>| match piece {
            Some(piece) if held.contains(piece) => memory.pieces.get(&piece).copied(),
            None if !held.is_empty() => memory.state,
            _ => host.backups.read(part.version, piece),
        };
        let mut pieces = part.pieces.iter().filter(|_| part.pieces.is_sharded());
        let state = of(None).filter(|&state| pieces.all(|piece| of(Some(piece)) == Some(state)));
        self.check(state.is_some(), || format!("{id:?} is to save {part:?}, which it lacks"));
        state.unwrap()
    }
}
