"""The `pgmjax` command. Each subcommand is a module with a `run`, imported only when it is chosen."""

from pgmjax.cli.entry import main as main
