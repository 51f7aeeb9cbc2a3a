"""The `cbmsweep` command: what each subcommand does and prints."""
