"""Has a file take and give integers, which spares converting them on every run."""

from hexport.backend.errors import LoweringError
from hexport.backend.frontend.program import results_of
from hexport.backend.ir import FLOAT, AnyEncoding, Encoding, Graph, Tensor
from hexport.partitioner.plan import Plan


def store(end: Tensor, encoding: object, name: str) -> None:
    if not isinstance(encoding, Encoding):
        raise LoweringError(f"integer_io needs {name} to be quantized, and it is in fp16.")
    end.dtype, end.encoding = encoding.dtype, encoding


def result_encoding(graph: Graph, output: Tensor) -> AnyEncoding | None:
    producers = graph.producers()
    source = producers[output].inputs[0]
    while not source.encoding and source in producers and producers[source].op.moves:
        source = producers[source].inputs[0]
    return source.encoding


def make_ends_integer(plan: Plan) -> None:
    results = plan.program.graph.output_node()
    done = set()
    for part in plan.partitions:
        consumers = part.encoded.consumers()
        for node, tensor in zip(part.inputs, part.encoded.inputs, strict=True):
            if tensor.dtype == FLOAT and node in plan.program.user_inputs and consumers[tensor]:
                if all(user in part.nodes or plan.program.is_constant(user) for user in node.users):
                    store(tensor, consumers[tensor][0].output.encoding, f"the input {node.name}")
                    done.add(node)
        for node, tensor in zip(part.outputs, part.encoded.outputs, strict=True):
            if tensor.dtype == FLOAT and set(node.users) <= {results, *part.nodes}:
                store(tensor, result_encoding(part.encoded, tensor), f"the output {node.name}")
                done.add(node)
    for node in (*plan.program.user_inputs, *results.all_input_nodes):
        is_real = any(tensor.is_floating_point() for tensor in results_of(node))
        if is_real and node.users and node not in done:
            raise LoweringError(f"integer_io needs {node.name} to touch one delegate, not the CPU.")
