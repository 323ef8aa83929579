//! Fixes for a worker under the system unit, which would not see what a user's own pip installs.

use super::{Case, libraries, quoted};
use crate::facts::Service;
use crate::verdict::Verdict;

const VENV: &str = "/opt/coord-venv";

/// The verdicts on a rank's libraries, with commands that install them where the worker looks.
pub fn check_libraries(case: &Case<'_>) -> Vec<Verdict> {
    let adapt = |verdict| case.facts.service.iter().fold(verdict, adapted);
    libraries::check(case).into_iter().map(adapt).collect()
}

fn adapted(verdict: Verdict, service: &Service) -> Verdict {
    let Some(pip) = verdict.command.clone().filter(|it| it.starts_with("pip ")) else {
        return verdict;
    };
    match &service.venv {
        Some(venv) => verdict.command(format!("sudo {}/bin/{pip}", quoted(venv))),
        None => verdict
            .fix("The worker's service sees no home folder, so give it a Python of its own")
            .command(format!(
                "sudo python3 -m venv {VENV} && sudo {VENV}/bin/{pip} && echo VIRTUAL_ENV={VENV} | \
                 sudo tee -a /etc/coord/worker.env && sudo systemctl restart coord-worker"
            )),
    }
}

#[test]
fn a_service_gets_its_libraries_in_a_python_that_it_sees() {
    use crate::facts::{Card, Facts, Libraries};
    let command = |service| {
        let gpus = vec![Card::default()];
        let libraries = Some(Libraries::default());
        let facts = Some(Facts { gpus, libraries, service, ..Facts::default() });
        let verdicts = super::quick(&[crate::HostReport { facts, ..Default::default() }]);
        verdicts[0].command.clone().unwrap()
    };
    assert!(command(None).starts_with("pip install nvidia-"));
    let first = command(Some(Service { venv: None }));
    assert!(first.contains("sudo /opt/coord-venv/bin/pip install nvidia-"), "{first}");
    assert!(first.contains("VIRTUAL_ENV=/opt/coord-venv | sudo tee -a /etc/coord/worker.env"));
    let own = command(Some(Service { venv: Some("/srv/my venv".into()) }));
    assert!(own.starts_with("sudo '/srv/my venv'/bin/pip install nvidia-"), "{own}");
}
