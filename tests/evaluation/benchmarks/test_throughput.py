import torch
from ultrastyle.comfyui.headless.workflows import StandardNodes
from ultrastyle.evaluation.benchmarks.random_sdxl import create_random_sdxl
from ultrastyle.evaluation.benchmarks.throughput import ThroughputBenchmark
from ultrastyle.evaluation.benchmarks.timer import StepTimer


def test_every_case_is_timed_once_per_step(run_node, miniature, lora_directory):
    nodes = StandardNodes(run_node, *create_random_sdxl(width=32), miniature[2])
    report = ThroughputBenchmark(
        nodes, resolution=64, step_count=2, compiles_peer=False
    ).run_benchmark(round_count=1)
    durations = report["seconds_per_step"]
    assert len(durations) >= 11
    assert not report["skipped"]
    assert report["seconds_to_the_end_of_step_1"].keys() == durations.keys()
    # Two steps give exactly one interval.
    assert all(0 < item["least"] == item["median"] == item["most"] for item in durations.values())
    ratio = durations["train, SSE"]["median"] / durations["train, bare passes"]["median"]
    assert report["train_overhead"] == round(ratio, 2)


def test_a_case_that_does_not_fit_is_skipped_with_its_reason():
    def run_out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory.\nDetails")

    timer = StepTimer()
    cases = {"large": run_out_of_memory, "small": lambda: [*map(timer.record_timestamp, range(2))]}
    report = timer.measure_cases(cases, round_count=2)
    assert report["skipped"] == {"large": "CUDA out of memory."}
    assert list(report["seconds_per_step"]) == ["small"]
