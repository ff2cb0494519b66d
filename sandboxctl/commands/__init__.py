"""The subcommands. Each module is named after the main command in it."""
