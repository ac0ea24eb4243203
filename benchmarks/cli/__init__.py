"""The `rlenvs` command."""
