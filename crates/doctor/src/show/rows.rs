//! One host's rows of the table.

use std::collections::BTreeMap;

use coord_job::{Adapter, AdapterKind, counted};

use crate::Version;
use crate::facts::{Card, Facts, Framework, FrameworkKind, Installed, Library, Probe, Space};
use crate::host::{HostReport, WorkerFacts};
use crate::wording::{process_in_words, size, some_of};

#[derive(Default)]
struct Rows(Vec<(String, String)>);

impl Rows {
    fn add(&mut self, label: impl Into<String>, value: impl Into<String>) {
        self.0.push((label.into(), value.into()));
    }

    /// A row for each value, or one that says that there is none.
    fn add_all(&mut self, label: &str, values: impl IntoIterator<Item = String>, none: &str) {
        let mut values = values.into_iter();
        self.add(label, values.next().unwrap_or_else(|| none.into()));
        values.for_each(|value| self.add("", value));
    }
}

pub fn of(host: &HostReport) -> Vec<(String, String)> {
    let mut rows = Rows::default();
    match &host.worker {
        Some(worker) if worker.cpu_slots > 0 => {
            let slots = counted(worker.cpu_slots, "CPU slot");
            rows.add("worker", format!("{}, offers {slots}", worker.release));
        }
        Some(WorkerFacts { release, adapters: Some(adapters), .. }) => {
            rows.add("worker", format!("{release}, offers {}", counted(adapters.len(), "adapter")));
        }
        Some(worker) => rows.add("worker", format!("{}, offers its GPUs", worker.release)),
        None if host.error.is_some() => rows.add("worker", "no answer"),
        None => {}
    }
    if let Some(facts) = &host.facts {
        // What was not looked at is not known to be absent.
        let none = |probe| if facts.failure(probe).is_some() { "unknown" } else { "none" };
        hardware(&mut rows, facts, none(Probe::Gpus));
        rows.add_all("wgpu adapters", facts.adapters.iter().map(adapter), none(Probe::Adapters));
        toolkits(&mut rows, facts, none(Probe::Files));
        libraries(&mut rows, facts);
        for kind in [FrameworkKind::PyTorch, FrameworkKind::TensorFlow] {
            let installed = facts.frameworks.iter().filter(|it| it.name == kind);
            rows.add_all(&format!("{kind:?}"), installed.map(framework), none(Probe::Files));
        }
        rows.add_all("disk", facts.disk.iter().map(space), "unknown");
        rows.add_all("shared memory", facts.shared_memory.iter().map(space), "unknown");
    }
    network(&mut rows, host);
    rows.0
}

fn or_unknown(version: &Option<Version>) -> String {
    version.as_ref().map_or("unknown version".into(), |version| version.to_string())
}

fn hardware(rows: &mut Rows, facts: &Facts, none: &str) {
    let system = &facts.system;
    let is_unread = system.kernel.is_empty() && facts.failure(Probe::Files).is_some();
    let or_unread = |absent| if is_unread { "unknown" } else { absent };
    let wsl = if system.is_wsl { "WSL2" } else { or_unread("not WSL2") };
    let parts = [&*system.name, &*system.kernel, wsl].into_iter().filter(|it| !it.is_empty());
    rows.add("system", Vec::from_iter(parts).join(", "));
    let driver = &facts.driver;
    let described = match &driver.cuda {
        Some(cuda) => Some(format!("{}, supports CUDA {cuda}", or_unknown(&driver.version))),
        None => driver.version.as_ref().map(ToString::to_string),
    };
    rows.add_all("driver", described, none);
    if facts.gpus.is_empty() {
        rows.add("NVIDIA's GPUs", none);
    }
    for (index, gpu) in facts.gpus.iter().enumerate() {
        rows.add(format!("GPU {index}"), card(gpu));
        for process in gpu.processes.iter().flatten() {
            rows.add("", format!("used by {}", process_in_words(process)));
        }
    }
    let resolved = facts.visible_gpus.as_ref().map(|visible| {
        let places =
            visible.iter().filter_map(|gpu| facts.gpus.iter().position(|it| it.uuid == gpu.uuid));
        let places = Vec::from_iter(places.map(|index| format!("GPU {index}"))).join(", ");
        format!(", so ranks get {}", if places.is_empty() { "no GPU of NVIDIA's" } else { &places })
    });
    let list = system.cuda_visible_devices.as_ref();
    let value = list.map_or(or_unread("not set").into(), |it| format!("{it:?}"));
    rows.add("CUDA_VISIBLE_DEVICES", value + &resolved.unwrap_or_default());
}

fn card(card: &Card) -> String {
    let parts = [
        Some(card.name.clone()),
        card.memory_bytes.map(size),
        card.compute_capability.as_ref().map(|it| format!("compute capability {it}")),
        card.used_bytes.map(|used| format!("{} used", size(used))),
        card.processes.as_ref().filter(|it| it.is_empty()).map(|_| "no process".into()),
        Some(card.uuid.clone()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn adapter(adapter: &Adapter) -> String {
    let parts = [
        Some(adapter.to_string()),
        (adapter.kind == AdapterKind::Integrated).then(|| "integrated".into()),
        Some(size(adapter.memory_bytes)),
        adapter.has_f16.then(|| "f16".into()),
        adapter.has_subgroups.then(|| "subgroups".into()),
        Some(adapter.driver.clone()).filter(|it| !it.is_empty()),
        adapter.unusable.as_ref().map(|cause| format!("not used: {cause}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn toolkits(rows: &mut Rows, facts: &Facts, none: &str) {
    let installed = |it: &Installed| format!("{}  {}", or_unknown(&it.version), it.path.display());
    rows.add_all("toolkits", facts.toolkits.iter().map(installed), none);
    let link = facts.cuda_link.as_ref().map(|link| {
        format!("-> {}{}", link.target.display(), if link.is_broken { " (gone)" } else { "" })
    });
    let is_folder = facts.toolkits.iter().any(|it| it.path.ends_with("usr/local/cuda"));
    rows.add_all("/usr/local/cuda", link, if is_folder { "a folder" } else { none });
    rows.add_all("nvcc", facts.nvcc.iter().map(installed), none);
}

fn libraries(rows: &mut Rows, facts: &Facts) {
    let Some(found) = &facts.libraries else { return rows.add("libraries", "unknown") };
    let unused = if found.are_usable { "" } else { " (no rank would load it)" };
    let each = [
        ("NVRTC", &found.nvrtc, unused),
        ("cuBLASLt", &found.cublas, unused),
        ("NCCL", &found.nccl, unused),
        ("cuDNN", &found.cudnn, " (for the frameworks)"),
    ];
    for (name, found, remark) in each {
        rows.add_all(name, found.as_ref().map(|it| library(it) + remark), "none");
    }
}

fn library(library: &Library) -> String {
    let mut version = match library.error {
        Some(_) => "does not load".into(),
        None => or_unknown(&library.version),
    };
    // NVRTC's and cuBLASLt's own versions say as much.
    if let Some(cuda) =
        library.cuda.filter(|&it| library.version.as_ref().is_none_or(|own| own.major() != it))
    {
        version += &format!(" for CUDA {cuda}");
    }
    format!("{version}  {}", library.path.display())
}

fn framework(framework: &Framework) -> String {
    let cuda = framework.cuda.as_ref().map_or("without CUDA".into(), |it| format!("for CUDA {it}"));
    let cudnn = framework.cudnn.as_ref().map_or(String::new(), |it| format!(" and cuDNN {it}"));
    format!("{}, built {cuda}{cudnn}  {}", framework.version, framework.path.display())
}

fn space(Space { path, free_bytes, total_bytes }: &Space) -> String {
    format!("{} free of {}  {}", size(*free_bytes), size(*total_bytes), path.display())
}

fn network(rows: &mut Rows, host: &HostReport) {
    let on = |interface: &Option<String>| {
        interface.as_ref().map_or(String::new(), |it| format!(" on {it}"))
    };
    if let Some(route) = &host.route {
        rows.add("ranks listen at", format!("{}{}", route.address, on(&route.interface)));
    }
    let mut outcomes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for path in &host.paths {
        let outcome = match &path.error {
            None => ("reaches", on(&path.interface)),
            Some(error) => ("does not reach", format!(" ({error})")),
        };
        outcomes.entry(outcome).or_default().push(&path.to);
    }
    for ((label, how), hosts) in outcomes {
        rows.add(label, some_of(&hosts) + &how);
    }
}
