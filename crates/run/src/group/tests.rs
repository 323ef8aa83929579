use super::*;

const RULES: Rules = Rules {
    min_hosts: 2,
    max_restarts: 0,
    grace: Duration::from_secs(10),
    silence_timeout: None,
    join_timeout: Duration::from_secs(60),
};

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Ranks 0 and 1 on host 0, and rank 2 on host 1.
fn started(rules: Rules) -> Group {
    let mut group = Group::new(rules);
    group.start([0, 0, 1], at(0));
    group
}

fn fails(rank: usize, seconds: u64, is_echo: bool) -> Event {
    let cause = Cause::Exit { how: "exit status: 1".into(), is_echo };
    Event::Exited { rank, failure: Some((cause, at(seconds))) }
}

fn all_go(group: &mut Group) -> Verdict {
    for rank in 0..3 {
        assert_eq!(group.take_verdict(), None);
        group.handle(Event::Gone { rank }, at(9));
    }
    group.take_verdict().unwrap()
}

fn blamed(verdict: Verdict) -> (usize, Cause) {
    let Verdict::Failed(failure) = verdict else { panic!("{verdict:?}") };
    (failure.rank, failure.cause)
}

#[test]
fn a_rank_that_succeeds_early_disturbs_nobody() {
    let mut group = started(RULES);
    assert_eq!(group.handle(Event::Exited { rank: 2, failure: None }, at(1)), []);
    assert_eq!(group.handle(Event::HostLost { host: 1, reason: "gone".into() }, at(2)), []);
    (0..2).for_each(|rank| drop(group.handle(Event::Gone { rank }, at(3))));
    assert_eq!(group.take_verdict(), Some(Verdict::Finished));
    assert_eq!(group.take_verdict(), None);
}

#[test]
fn the_earliest_failure_is_blamed_whenever_its_news_arrives() {
    let mut group = started(RULES);
    assert_eq!(group.handle(fails(0, 5, false), at(5)), [Action::End(SIGTERM)]);
    assert_eq!(group.handle(fails(2, 4, false), at(6)), []);
    assert_eq!(group.handle(fails(1, 6, false), at(6)), []);
    assert_eq!(blamed(all_go(&mut group)).0, 2);
}

#[test]
fn a_complaint_waits_for_the_peer_that_caused_it() {
    let mut group = started(RULES);
    assert_eq!(group.handle(fails(0, 1, true), at(1)), []);
    assert_eq!(group.handle(Event::Tick, at(2)), []);
    assert_eq!(group.handle(fails(1, 3, false), at(3)), [Action::End(SIGTERM)]);
    assert_eq!(blamed(all_go(&mut group)).0, 1);

    let mut group = started(RULES);
    group.handle(fails(0, 1, true), at(1));
    assert_eq!(group.handle(Event::Tick, at(1) + DOUBT), [Action::End(SIGTERM)]);
    assert_eq!(blamed(all_go(&mut group)).0, 0);
}

#[test]
fn a_lost_host_explains_complaints_but_not_an_earlier_crash() {
    for (is_echo, rank) in [(true, 2), (false, 0)] {
        let mut group = started(RULES);
        group.handle(fails(0, 1, is_echo), at(1));
        group.handle(Event::HostLost { host: 1, reason: "gone".into() }, at(2));
        (0..2).for_each(|rank| drop(group.handle(Event::Gone { rank }, at(3))));
        assert_eq!(blamed(group.take_verdict().unwrap()).0, rank);
    }
}

#[test]
fn ranks_get_their_grace_and_then_their_host_is_given_up() {
    let mut group = started(RULES);
    assert_eq!(group.handle(Event::HostLeaving { host: 1 }, at(1)), [Action::End(SIGTERM)]);
    group.handle(Event::Gone { rank: 2 }, at(2));
    assert_eq!(group.handle(Event::Tick, at(10)), []);
    assert_eq!(group.handle(Event::Tick, at(11)), [Action::Kill]);
    assert_eq!(group.handle(Event::Tick, at(11) + KILL_PATIENCE), [Action::GiveUp { host: 0 }]);
    assert_eq!(blamed(group.take_verdict().unwrap()).0, 2);
}

#[test]
fn restarts_are_counted_and_a_stop_ends_them() {
    let mut group = Group::new(Rules { max_restarts: 2, ..RULES });
    let mut fail = |stops: bool| {
        group.start([0, 0, 1], at(0));
        group.handle(fails(1, 1, false), at(1));
        if stops {
            assert_eq!(group.handle(Event::Stop { signal: 2 }, at(2)), []);
        }
        all_go(&mut group)
    };
    assert!(matches!(fail(false), Verdict::Restart(_)));
    assert!(matches!(fail(false), Verdict::Restart(_)));
    assert!(matches!(fail(false), Verdict::Failed(_)));
    assert_eq!(fail(true), Verdict::Stopped);
}

#[test]
fn a_stop_passes_its_own_signal_on_and_an_abort_kills() {
    let mut group = started(RULES);
    assert_eq!(group.handle(Event::Stop { signal: 2 }, at(1)), [Action::End(2)]);
    assert_eq!(group.handle(Event::Abort, at(2)), [Action::Kill]);
    assert_eq!(all_go(&mut group), Verdict::Stopped);
}

#[test]
fn only_the_whole_groups_silence_is_a_hang() {
    let mut group = started(Rules { silence_timeout: Some(at(3)), ..RULES });
    group.handle(Event::Printed { rank: 2 }, at(1));
    group.handle(Event::Printed { rank: 0 }, at(2));
    assert_eq!(group.handle(Event::Tick, at(4)), []);
    assert_eq!(group.handle(Event::Tick, at(5)), [Action::End(SIGTERM)]);
    assert_eq!(blamed(all_go(&mut group)), (1, Cause::Silence(at(3))));
}

#[test]
fn too_few_hosts_are_waited_for_until_the_deadline() {
    let group = Group::new(RULES);
    let outcomes =
        [(2, 0), (1, 59), (1, 60)].map(|(hosts, waited)| group.rendezvous(hosts, at(waited)));
    assert_eq!(outcomes, [Rendezvous::Start, Rendezvous::Wait, Rendezvous::TooFew]);
}

#[test]
fn a_stop_does_not_hide_an_earlier_failure() {
    let mut group = started(RULES);
    group.handle(fails(1, 1, false), at(1));
    group.handle(Event::Stop { signal: 2 }, at(5));
    assert_eq!(blamed(all_go(&mut group)).0, 1);
}
