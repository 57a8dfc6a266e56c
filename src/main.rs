//! The `solocron` command.

fn main() -> std::process::ExitCode {
    solocron::cli::main()
}
