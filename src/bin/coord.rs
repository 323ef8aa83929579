fn main() -> std::process::ExitCode {
    coord::coord_main(&coord::Registry::builtin())
}
