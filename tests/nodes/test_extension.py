"""Properties of every node's schema. test_golden.py pins the ids, inputs and outputs."""

import json
from pathlib import Path

import folder_paths
import pytest
from ultrastyle.nodes.extension import NODE_CLASSES

SAVED_WIDGETS = json.loads((Path(__file__).parents[1] / "fixtures/widgets.json").read_bytes())

pytestmark = pytest.mark.parametrize("node_class", NODE_CLASSES)


def test_every_input_and_output_has_a_tooltip(node_class):
    schema = node_class.GET_SCHEMA()
    assert schema.description
    assert all(item.tooltip for item in [*schema.inputs, *schema.outputs])


def test_saved_widget_values_keep_their_order_and_stay_valid(
    lora_directory, monkeypatch, node_class
):
    """The fixture has each widget's default, followed by other values that a workflow may hold."""
    monkeypatch.setattr(folder_paths, "input_directory", str(lora_directory))
    widgets = {}
    for group in ("required", "optional"):
        for name, (io_type, options) in node_class.INPUT_TYPES().get(group, {}).items():
            if isinstance(io_type, list):
                options = options | {"options": io_type}
            if "options" in options or "default" in options:
                widgets[name] = options
    saved_widgets = SAVED_WIDGETS[node_class.GET_SCHEMA().node_id]
    assert list(widgets) == list(saved_widgets)
    for name, (default, *values) in saved_widgets.items():
        options = widgets[name]
        assert options.get("default", (options.get("options") or [None])[0]) == default, name
        if "options" in options:
            assert set(values) <= set(options["options"])
        else:
            assert all(options["min"] <= value <= options["max"] for value in values)
