"""Runs ExecuTorch's own operator conformance suite on hexport, on the stock runtime.

python scripts/conformance.py [pytest arguments, such as -k conv]
"""

import functools
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from hexport.backend.qnn.library import library_folder

LEAST_PASSED, LEAST_DELEGATED = 365, 355


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.on_cpu: dict[str, set[str]] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        report = yield
        if call.when == "call" or report.skipped:
            self.counts[report.outcome] += 1
        if call.when == "call" and report.passed:
            results = item.funcargs["test_runner"]._results
            if left := {str(op) for result in results for op in result.undelegated_op_counts or ()}:
                self.on_cpu[item.name] = left
        return report


def flow() -> Any:
    from executorch.backends.test.harness import Tester
    from executorch.backends.test.harness.stages import StageType, ToEdgeTransformAndLower
    from executorch.backends.test.suite.flow import TestFlow

    from hexport.backend import compile_specs
    from hexport.partitioner import HtpPartitioner

    lowering = functools.partial(ToEdgeTransformAndLower, lambda: HtpPartitioner(compile_specs()))
    stages = Tester.default_stage_classes() | {StageType.TO_EDGE_TRANSFORM_AND_LOWER: lowering}
    return TestFlow("hexport", "hexport", functools.partial(Tester, stage_classes=stages))


def main() -> int:
    # The stock runtime finds QNN through the loader's path, which is read as a process starts.
    if os.environ.get("LD_LIBRARY_PATH") != (folder := str(library_folder())):
        os.execve(
            sys.executable,
            sys.orig_argv,
            os.environ | {"LD_LIBRARY_PATH": folder, "QNN_SDK_ROOT": ""},
        )
    from executorch.backends.test.suite import flow as flows

    only, tally = flow(), Tally()
    flows.all_flows = lambda: {only.name: only}
    suite = Path(flows.__file__).parent
    settings = ["-q", "--tb=line", "--show-capture=no", "-p", "no:cacheprovider", "-c", os.devnull]
    pytest.main(
        [
            str(suite / "operators"),
            "--rootdir",
            str(suite),
            *settings,
            "-W",
            "ignore",
            *sys.argv[1:],
        ],
        [tally],
    )
    for name, left in tally.on_cpu.items():
        print(f"on the CPU in {name}: {', '.join(sorted(left))}")
    passed, failed = tally.counts["passed"], tally.counts["failed"]
    delegated = passed - len(tally.on_cpu)
    print(f"{passed} of {passed + failed} passed, {delegated} of them wholly delegated")
    is_enough = passed >= LEAST_PASSED and delegated >= LEAST_DELEGATED
    return int(bool(failed) if sys.argv[1:] else not is_enough)


if __name__ == "__main__":
    sys.exit(main())
