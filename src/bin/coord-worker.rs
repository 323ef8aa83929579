fn main() -> std::process::ExitCode {
    coord::worker_main(&coord::Registry::builtin())
}
