"""The `ultrastyle` command."""
