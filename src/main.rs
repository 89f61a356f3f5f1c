fn main() -> std::process::ExitCode {
    edgetrust::cli::main()
}
