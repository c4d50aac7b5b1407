"""`make docs`: regenerates the input and output tables of `web/docs` from the node schemas."""

from collections.abc import Iterator
from typing import Any

from ..comfyui.headless.workspace import PACK_DIRECTORY, start_temporary_comfyui

HELP_DIRECTORY = PACK_DIRECTORY / "web/docs"
# Everything from this heading to the end of a page is generated.
GENERATED_HEADING = "## Inputs"


def render_tables(node_class: Any) -> Iterator[str]:
    from ..nodes.inputs import KSAMPLER_INPUTS

    schema = node_class.GET_SCHEMA()
    has_ksampler_inputs = {node_input.id for node_input in schema.inputs} >= {*KSAMPLER_INPUTS}
    yield from (GENERATED_HEADING, "", "| Input | Default | Meaning |", "|---|---|---|")
    for node_input in schema.inputs:
        options, io_type = node_input.as_dict(), node_input.get_io_type()
        choices = io_type if isinstance(io_type, list) else options.get("options", [""])
        # The directory options depend on the installation.
        default = "" if node_input.id == "directory" else options.get("default", choices[0])
        is_builtin = has_ksampler_inputs and node_input.id in KSAMPLER_INPUTS
        meaning = "As in KSampler." if is_builtin else node_input.tooltip
        yield f"| `{node_input.id}` | {'' if default == '' else f'`{default}`'} | {meaning} |"
    yield from ("", "## Outputs", "", "| Output | Meaning |", "|---|---|")
    for output in schema.outputs:
        yield f"| `{output.display_name or output.io_type}` | {output.tooltip} |"


def render_help_pages() -> dict[str, str]:
    """Return each page's text by filename. ComfyUI must be imported."""
    from ..nodes.extension import NODE_CLASSES

    pages = {}
    for node_class in NODE_CLASSES:
        path = HELP_DIRECTORY / f"{node_class.GET_SCHEMA().node_id}.md"
        prose = path.read_text(encoding="utf-8").partition(GENERATED_HEADING)[0].rstrip()
        pages[path.name] = "\n".join([prose, "", *render_tables(node_class), ""])
    return pages


if __name__ == "__main__":
    with start_temporary_comfyui({}):
        for filename, text in render_help_pages().items():
            (HELP_DIRECTORY / filename).write_text(text, encoding="utf-8")
