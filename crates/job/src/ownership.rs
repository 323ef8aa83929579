//! Which ranks hold each piece of sharded state.
//!
//! It is rendezvous hashing with bounded loads: each piece ranks the devices by a hash, and goes to
//! the first that still has space for it. The largest pieces choose first, so that the small ones
//! even out the loads. A device that comes or goes leaves most choices as they were.

use std::cmp::Reverse;

use crate::PieceSet;
use crate::random::derive;

/// How far a rank may be filled beyond an even share. More would move fewer pieces.
const SLACK: f64 = 1.01;

/// A device of the job. Its process may be replaced, and its rank changes with the generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberId {
    pub host: u32,
    pub slot: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ownership {
    /// 1 or 2.
    pub copies: usize,
    /// For each piece, first its owner, which sends its weights and saves it. The second rank holds
    /// the other copy: on its device if there are two `copies`, and else as a backup in its host's
    /// memory. It is on another host if there is one.
    pub ranks: Vec<[u32; 2]>,
}

impl Ownership {
    /// A pure function of the pieces' `sizes` and of the `members`, which are in order of rank.
    pub fn new(sizes: &[u64], members: &[MemberId], copies: usize) -> Self {
        let copies = copies.min(members.len());
        let spans_hosts = members.iter().any(|member| member.host != members[0].host);
        let total = sizes.iter().sum();
        let mut devices = Loads::new(members, spans_hosts, copies, total);
        let mut backups = Loads::new(members, spans_hosts, 1, total);
        let mut owned = vec![0; members.len()];
        let mut order: Vec<_> = (0..sizes.len()).collect();
        order.sort_by_key(|&piece| Reverse(sizes[piece]));
        let mut ranks = vec![[0; 2]; sizes.len()];
        let mut left = total;
        for piece in order {
            let size = sizes[piece];
            let needy = devices.zone_in_need(left - size / 2).filter(|_| copies == 2);
            let first = devices.give(piece, size, |zone| needy.is_none_or(|needy| zone == needy));
            let taken = devices.zones[first];
            let mut pair = match (copies, spans_hosts) {
                (1, false) => [first; 2],
                (1, true) => [first, backups.give(piece, size, |zone| zone != taken)],
                _ => [first, devices.give(piece, size, |zone| zone != taken)],
            };
            if copies == 2 && owned[pair[1]] < owned[pair[0]] {
                pair.reverse();
            }
            owned[pair[0]] += size;
            ranks[piece] = pair.map(|rank| rank as u32);
            left -= size;
        }
        Self { copies, ranks }
    }

    pub fn owner(&self, piece: usize) -> usize {
        self.ranks[piece][0] as usize
    }

    /// The ranks that have it on their devices.
    pub fn holders(&self, piece: usize) -> &[u32] {
        &self.ranks[piece][..self.copies]
    }

    pub fn held_by(&self, rank: usize) -> PieceSet {
        PieceSet::from_fn(self.ranks.len(), |piece| self.holders(piece).contains(&(rank as u32)))
    }

    pub fn owned_by(&self, rank: usize) -> PieceSet {
        PieceSet::from_fn(self.ranks.len(), |piece| self.owner(piece) == rank)
    }

    /// With one copy, the pieces that it keeps in its host's memory. They include its own, since a
    /// host that is lost takes along what it kept for the others.
    pub fn backed_up_by(&self, rank: usize) -> PieceSet {
        PieceSet::from_fn(self.ranks.len(), |piece| self.ranks[piece].contains(&(rank as u32)))
    }

    /// The rank that holds the most, and the sum of its pieces' `sizes`.
    pub fn fullest(&self, sizes: &[u64]) -> (usize, u64) {
        let ranks = self.ranks.iter().flatten().max().map_or(0, |&last| last as usize + 1);
        let mut loads = vec![0; ranks];
        for (piece, size) in sizes.iter().enumerate() {
            self.holders(piece).iter().for_each(|&rank| loads[rank as usize] += size);
        }
        loads.into_iter().enumerate().max_by_key(|&(_, load)| load).unwrap_or_default()
    }

    /// For each piece that one of its holders lacks, a rank that can send it. `at_hand` are, by
    /// rank, the pieces that it has or can read. `None` if no rank has some piece.
    pub fn senders(&self, at_hand: &[PieceSet]) -> Option<Vec<Option<u32>>> {
        let sender = |piece: usize| {
            let has_it = |&rank: &u32| at_hand[rank as usize].contains(piece);
            let mut holders = self.holders(piece).iter().copied();
            if holders.clone().all(|rank| has_it(&rank)) {
                return Some(None);
            }
            holders.find(has_it).or_else(|| (0..at_hand.len() as u32).find(has_it)).map(Some)
        };
        (0..self.ranks.len()).map(sender).collect()
    }
}

/// How a job's state is sharded, for those who decide which ranks hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sharding {
    /// What each piece takes of its holder's memory.
    pub piece_bytes: Vec<u64>,
    /// What a rank has for pieces, beside a micro-batch.
    pub capacity: u64,
    /// There is only one while the ranks have no memory for two.
    pub copies: usize,
}

impl Sharding {
    /// `None` if these ranks cannot hold the state.
    pub fn ownership(&self, members: &[MemberId]) -> Option<Ownership> {
        let copies = (1..=self.copies.min(members.len())).rev();
        let mut choices = copies.map(|copies| Ownership::new(&self.piece_bytes, members, copies));
        choices.find(|it| it.fullest(&self.piece_bytes).1 <= self.capacity)
    }
}

/// What each rank has been given so far. A zone is what may fail as one: a host, or on a single
/// host a rank. No zone gets a piece twice.
struct Loads {
    keys: Vec<u64>,
    zones: Vec<usize>,
    loads: Vec<f64>,
    /// Each rank's even share.
    shares: Vec<f64>,
    /// What each zone lacks of its even share.
    lacking: Vec<f64>,
}

impl Loads {
    fn new(members: &[MemberId], spans_hosts: bool, copies: usize, total: u64) -> Self {
        let groups = members.chunk_by(|one, next| spans_hosts && one.host == next.host);
        let counts: Vec<_> = groups.map(<[_]>::len).collect();
        let zones: Vec<_> =
            counts.iter().enumerate().flat_map(|(zone, &count)| vec![zone; count]).collect();
        let (total, all) = (total as f64, members.len());
        // A zone with more than half the ranks holds one whole copy, and the others share the second.
        let largest = counts.iter().copied().max().unwrap_or(0);
        let share_of = |count: usize| match copies * largest > all {
            true if count == largest => total / count as f64,
            true => total / (all - largest) as f64,
            false => copies as f64 * total / all as f64,
        };
        Self {
            keys: members.iter().map(|it| derive(it.host.into(), it.slot.into())).collect(),
            shares: zones.iter().map(|&zone| share_of(counts[zone])).collect(),
            lacking: counts.iter().map(|&count| count as f64 * share_of(count)).collect(),
            loads: vec![0.0; all],
            zones,
        }
    }

    /// One that reaches its share only if it takes all that is `left`.
    fn zone_in_need(&self, left: u64) -> Option<usize> {
        let neediest =
            self.lacking.iter().enumerate().max_by(|one, other| one.1.total_cmp(other.1));
        neediest.filter(|(_, lacking)| **lacking >= left as f64).map(|(zone, _)| zone)
    }

    fn give(&mut self, piece: usize, size: u64, is_open: impl Fn(usize) -> bool) -> usize {
        let fill = |rank: usize| (self.loads[rank] + size as f64) / self.shares[rank];
        let liking = |rank: usize| derive(self.keys[rank], piece as u64);
        let open = || (0..self.zones.len()).filter(|&rank| is_open(self.zones[rank]));
        let emptiest = |&one: &usize, &other: &usize| {
            fill(one).total_cmp(&fill(other)).then_with(|| liking(other).cmp(&liking(one)))
        };
        let rank = (open().filter(|&rank| fill(rank) <= SLACK).max_by_key(|&rank| liking(rank)))
            .or_else(|| open().min_by(emptiest))
            .expect("a second copy is placed only where there is a second zone");
        self.loads[rank] += size as f64;
        self.lacking[self.zones[rank]] -= size as f64;
        rank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In millions of parameters: Llama 3 8B, with its tables in row ranges.
    fn sizes() -> Vec<u64> {
        [[17, 4, 4, 17, 59, 59, 59].repeat(32), vec![16; 64]].concat()
    }

    fn cluster(slots: &[u32]) -> Vec<MemberId> {
        let on_host = |(&slots, host)| (0..slots).map(move |slot| MemberId { host, slot });
        slots.iter().zip(0..).flat_map(on_host).collect()
    }

    #[test]
    fn the_fullest_rank_is_within_three_percent_of_the_least_possible() {
        let total = sizes().iter().sum::<u64>() as f64;
        let cases: [(&[u32], usize, f64); 9] = [
            (&[8], 1, 1.0 / 8.0),
            (&[8], 2, 2.0 / 8.0),
            (&[7], 2, 2.0 / 7.0),
            (&[2], 2, 1.0),
            (&[8, 8], 2, 1.0 / 8.0),
            (&[4, 4, 4], 2, 2.0 / 12.0),
            (&[4, 2, 2], 2, 1.0 / 4.0),
            (&[8, 2, 1], 2, 1.0 / 3.0),
            (&[8, 2, 1], 1, 1.0 / 11.0),
        ];
        for (slots, copies, least) in cases {
            let load = Ownership::new(&sizes(), &cluster(slots), copies).fullest(&sizes()).1;
            assert!(load as f64 <= 1.03 * least * total, "{slots:?} × {copies}: {load}");
        }
    }

    #[test]
    fn the_second_copy_survives_the_loss_of_any_host_or_of_a_lone_hosts_rank() {
        for (slots, copies) in [(&[3, 1][..], 1), (&[3, 1], 2), (&[1, 2, 5], 2), (&[5], 2)] {
            let members = cluster(slots);
            for pair in Ownership::new(&sizes(), &members, copies).ranks {
                let [first, second] = pair.map(|rank| members[rank as usize]);
                assert!(first != second && (slots.len() == 1 || first.host != second.host));
            }
        }
        assert_eq!(
            Ownership::new(&[5], &cluster(&[1]), 2),
            Ownership { copies: 1, ranks: vec![[0; 2]] }
        );
    }

    #[test]
    fn losing_one_of_sixteen_ranks_moves_under_a_fifth_of_the_state() {
        let sizes = sizes();
        let all = cluster(&[8, 8]);
        for copies in [1, 2] {
            let holders = |members: &[MemberId]| {
                let ownership = Ownership::new(&sizes, members, copies);
                let of = |piece| {
                    ownership.holders(piece).iter().map(|&it| members[it as usize]).collect()
                };
                (0..sizes.len()).map(of).collect::<Vec<Vec<_>>>()
            };
            for lost in &all {
                let survivors: Vec<_> = all.iter().copied().filter(|it| it != lost).collect();
                let moves = holders(&all).into_iter().zip(holders(&survivors)).zip(&sizes);
                let moved: u64 = moves
                    .map(|((old, new), size)| {
                        size * new.iter().filter(|it| !old.contains(it)).count() as u64
                    })
                    .sum();
                assert!(5 * moved < copies as u64 * sizes.iter().sum::<u64>(), "{lost:?}: {moved}");
            }
        }
    }
}
