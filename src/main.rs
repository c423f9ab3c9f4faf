fn main() -> std::process::ExitCode {
    eva::cli::main()
}
