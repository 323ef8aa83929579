fn main() -> std::process::ExitCode {
    coord::shard_tool_main()
}
