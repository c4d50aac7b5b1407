"""Runs ComfyUI in this process, without a server. For the CLI and the tests."""
