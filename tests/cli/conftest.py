"""Runs commands in the test process, which saves starting ComfyUI for each."""

import sys
from contextlib import contextmanager
from typing import NamedTuple

import folder_paths
import pytest
from ultrastyle.cli.main import main
from ultrastyle.comfyui.headless.workspace import create_link


class CommandResult(NamedTuple):
    stdout: str
    error: str | None
    """What the command reports on failure."""


@pytest.fixture
def call_command(executor, lora_directory, command_environment, monkeypatch, capsys):
    """Calls the entry point on the session's ComfyUI. Adapters are saved in `lora_directory`."""

    @contextmanager
    def reuse_comfyui(links):
        paths = {
            executor.input_directory.parent / name: target
            for name, target in links.items()
            if name != "models/loras"
        }
        for path, target in paths.items():
            create_link(path, target)
        folder_paths.filename_list_cache.clear()
        try:
            yield executor
        finally:
            executor.executor.reset()
            for path in paths:
                path.unlink()

    def call_main(*arguments):
        arguments = *arguments, "--adapters", lora_directory
        monkeypatch.setattr(sys, "argv", ["ultrastyle", *map(str, arguments)])
        try:
            main()
        except SystemExit as error:
            output = capsys.readouterr()
            return CommandResult(output.out, f"{output.err}{error.code}")
        return CommandResult(capsys.readouterr().out, None)

    monkeypatch.setattr("ultrastyle.cli.options.start_temporary_comfyui", reuse_comfyui)
    return call_main
