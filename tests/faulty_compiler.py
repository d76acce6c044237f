"""Qualcomm's compiler, but failing on every Softmax in the way that $FAULT names."""

import os
import time

from hexport.backend.errors import QnnError
from hexport.backend.qnn.compiler import compile_context as real


def compile_context(soc, graphs, *options):
    for node in (
        node for graph in graphs.values() for node in graph.nodes if node.op.name == "Softmax"
    ):
        if os.environ["FAULT"] == "wrong":
            node.params["beta"] = 4.0
            continue
        if os.environ["FAULT"] == "crash":
            os.abort()
        if os.environ["FAULT"] == "hang":
            time.sleep(60)
        raise QnnError("error 1002")
    return real(soc, graphs, *options)
