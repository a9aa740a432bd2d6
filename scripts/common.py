"""What the experiment scripts share: workloads, resumable results and tables."""

import argparse
import contextlib
import json
import platform
import re
import statistics
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "docs" / "results"
OPENML = {
    "credit-g": "31_credit-g",
    "vehicle": "53_vehicle",
    "kc1": "3917_kc1",
    "blood": "10101_blood-transfusion-service-center",
    "australian": "146818_Australian",
    "car": "146821_car",
    "segment": "146822_segment",
}
# The tasks on which the policies were developed, with digits and FEMNIST. The rest are held out.
DEVELOPMENT = [
    *(f"{model}/{number}@openml" for model in ("lr", "mlp") for number in (31, 53, 146821)),
    *("gcn/cora", "gcn/citeseer"),
]
# The small set-up for image experiments on a few CPU cores.
SMALL = {"model.hidden": 128, "stepwise.space": "paper_small", "use_gpu": False}

KEPT = (
    *("val_loss", "test_loss", "test_acc"),
    *("rounds", "local_samples", "virtual_seconds", "recommended"),
)


def parser(doc):
    arguments = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawTextHelpFormatter
    )
    arguments.add_argument(
        "--data-root", type=Path, required=True, help="holds femnist/, cifar10/ and openml/"
    )
    arguments.add_argument("--results", type=Path, default=RESULTS, help="where results are kept")
    return arguments


def workload(root, name):
    """Return the preset and the overrides that read a data set."""
    if name in OPENML:
        path = root / "openml" / f"{OPENML[name]}.arff"
        return "tabular", {"data.file_path": str(path), "data.splits": [0.8, 0.1, 0.1]}
    return name, {} if name == "digits" else {"data.file_path": str(root / name)}


def run_preset(root, name, folder, overrides):
    """Run or resume on one thread, and return the figures in `result.json`."""
    from fs_stepwise import load_config, run

    preset, paths = workload(root, name)
    place = {"outdir": str(folder.parent), "expname": folder.name}
    if folder.exists():
        place["stepwise.resume"] = str(folder)
    quiet = {"stepwise.threads": 1, "verbose": 0}
    result = run(
        load_config(preset, {"eval.split": ["val"], **paths, **place, **quiet, **overrides})
    )
    return {key: result[key] for key in KEPT}


@contextlib.contextmanager
def changed(changes):
    """Replace constants of the package, given by dotted name, for a while."""
    with contextlib.ExitStack() as patches:
        for constant, value in changes.items():
            patches.enter_context(mock.patch(f"fs_stepwise.{constant}", value))
        yield


class Results:
    """One JSON line a measurement. What is already there is not measured again."""

    def __init__(self, folder, name):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.jsonl"
        self.path.touch()

    def rows(self, **wanted):
        rows = map(json.loads, self.path.read_text().splitlines())
        return [row for row in rows if wanted.items() <= row.items()]

    def get(self, measure, **key):
        if not self.rows(**key):
            line = json.dumps({**key, **measure(), "machine": machine()})
            with self.path.open("a") as file:
                file.write(line + "\n")
        return self.rows(**key)[0]


def machine():
    import torch

    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = names[0] if names else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}"


def spread(values, form=".2f", scale=1):
    """Format as mean and standard deviation."""
    values = [value * scale for value in values]
    deviation = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{deviation}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
