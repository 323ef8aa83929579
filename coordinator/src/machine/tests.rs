use super::*;

const GENERATION: u64 = 8;
const START: Duration = Duration::ZERO;

fn start(members: usize, origin: Origin) -> Machine {
    let names = (0..members).map(|rank| format!("rank {rank}")).collect();
    let (machine, actions) = Machine::start(names, origin, GENERATION - 1);
    assert_eq!(actions[0], Action::NoteGeneration(GENERATION));
    assert_eq!(actions.len(), 1 + members);
    machine
}

fn tell(machine: &mut Machine, member: usize, report: Report) -> Vec<Action> {
    machine.handle(Event::Report { member, report }, START)
}

fn ready(step: Option<u64>) -> Report {
    Report::Ready { generation: GENERATION, step, contact: vec![] }
}

fn ended() -> Report {
    Report::Ended { generation: GENERATION, step: 3, finished: true }
}

fn saved() -> Report {
    Report::Saved { step: 3, reason: SaveReason::Interval, files: Ok(vec![]) }
}

fn collected(result: Result<(), String>) -> Event {
    Event::Collected { member: 0, step: 3, reason: SaveReason::Interval, result }
}

fn complaint() -> Report {
    Report::Failed { message: "lost the connection".into(), refused: false }
}

fn training(members: usize) -> Machine {
    let mut machine = start(members, Origin::Seed);
    (0..members).for_each(|member| drop(tell(&mut machine, member, ready(None))));
    let joined = Report::Joined { generation: GENERATION, step: 0, backend: String::new() };
    let actions: Vec<_> =
        (0..members).flat_map(|member| tell(&mut machine, member, joined.clone())).collect();
    assert_eq!(
        actions.iter().filter(|action| matches!(action, Action::Begin { step: 0 })).count(),
        1
    );
    machine
}

fn source_of(actions: &[Action]) -> (u32, Origin) {
    match actions {
        [Action::Send { command: Command::Form { source, origin, .. }, .. }, ..] => {
            (*source, *origin)
        }
        other => panic!("no generation was formed: {other:?}"),
    }
}

fn outcome(actions: &[Action]) -> Option<&Outcome> {
    actions
        .iter()
        .find_map(|action| if let Action::End(outcome) = action { Some(outcome) } else { None })
}

#[test]
fn a_job_finishes_when_the_last_of_a_thousand_ranks_has_ended() {
    let mut machine = training(1000);
    for member in 1..1000 {
        assert_eq!(tell(&mut machine, member, ended()), []);
    }
    assert_eq!(machine.handle(Event::Lost { member: 5, reason: "gone".into() }, START), []);
    assert_eq!(tell(&mut machine, 0, ended()), [Action::End(Outcome::Finished)]);
    assert_eq!(machine.handle(Event::Tick, START), []);
}

#[test]
fn a_checkpoint_is_sent_only_when_no_rank_has_state() {
    let mut machine = start(2, Origin::Checkpoint);
    assert_eq!(tell(&mut machine, 1, ready(None)), []);
    assert_eq!(tell(&mut machine, 0, ready(None)), [Action::SendState { member: 0 }]);
    assert_eq!(source_of(&machine.handle(Event::StateSent, START)), (0, Origin::Checkpoint));

    let mut machine = start(4, Origin::Checkpoint);
    let steps = [None, Some(6), Some(7), Some(7)].into_iter().enumerate();
    let actions: Vec<_> =
        steps.flat_map(|(member, step)| tell(&mut machine, member, ready(step))).collect();
    assert_eq!(source_of(&actions), (2, Origin::Memory));
}

#[test]
fn an_older_generation_is_ignored_and_a_late_rank_is_named() {
    let mut machine = start(2, Origin::Seed);
    tell(&mut machine, 0, ready(None));
    assert_eq!(
        tell(
            &mut machine,
            1,
            Report::Ready { generation: GENERATION - 1, step: None, contact: vec![] }
        ),
        []
    );
    assert_eq!(machine.handle(Event::Tick, Duration::from_secs(299)), []);
    let actions = machine.handle(Event::Tick, Duration::from_secs(300));
    assert!(
        matches!(outcome(&actions), Some(Outcome::Failed(why)) if why.starts_with("rank 1 was not ready"))
    );
}

#[test]
fn a_death_is_blamed_rather_than_the_complaint_that_it_caused() {
    let mut machine = training(3);
    assert_eq!(tell(&mut machine, 0, complaint()), []);
    let actions = machine.handle(Event::Lost { member: 2, reason: "killed".into() }, START);
    assert_eq!(outcome(&actions), Some(&Outcome::Failed("rank 2 was lost: killed".into())));

    let mut machine = training(3);
    tell(&mut machine, 1, complaint());
    tell(&mut machine, 0, complaint());
    let actions = machine.handle(Event::Tick, Duration::from_secs(1));
    assert_eq!(outcome(&actions), Some(&Outcome::Failed("rank 1: lost the connection".into())));
}

#[test]
fn a_failing_job_still_waits_for_a_checkpoint_on_its_way() {
    let mut machine = training(2);
    tell(&mut machine, 0, saved());
    assert_eq!(machine.handle(Event::Fault("damaged".into()), START), []);
    assert_eq!(
        outcome(&machine.handle(collected(Ok(())), START)),
        Some(&Outcome::Failed("damaged".into()))
    );
}

#[test]
fn a_checkpoint_that_fails_is_fatal_only_as_the_last() {
    for (retry_succeeds, expected) in [
        (true, Outcome::Finished),
        (false, Outcome::Failed("step 3 could not be saved: disk full".into())),
    ] {
        let mut machine = training(1);
        tell(&mut machine, 0, saved());
        let actions = machine.handle(collected(Err("disk full".into())), START);
        assert_eq!(actions.last(), Some(&Action::Send { member: 0, command: Command::Release }));
        if retry_succeeds {
            tell(&mut machine, 0, saved());
            machine.handle(collected(Ok(())), START);
        }
        assert_eq!(tell(&mut machine, 0, ended()), [Action::End(expected)]);
    }
}

#[test]
fn a_stop_before_training_needs_no_checkpoint() {
    assert_eq!(
        start(2, Origin::Seed).handle(Event::StopRequested, START),
        [Action::End(Outcome::Stopped)]
    );
    let stops = [0, 1].map(|member| Action::Send { member, command: Command::Stop });
    assert_eq!(training(2).handle(Event::StopRequested, START), stops);
}
