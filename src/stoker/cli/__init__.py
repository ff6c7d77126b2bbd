"""The `stoker` command: one file a subcommand, each with `run(options)`."""
