"""A workflow on the miniature, for tests that run through ComfyUI's executor."""

import pytest
from ultrastyle.comfyui.headless.executor import WorkflowBuilder
from ultrastyle.comfyui.headless.workflows import StandardNodes


@pytest.fixture
def workflow(executor):
    return WorkflowBuilder()


@pytest.fixture
def nodes(workflow):
    return StandardNodes.load_checkpoint(workflow.add_node, None)
