"""A module that export gave, as the front end sees a program."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node

from hexport.backend.compat.pytorch import OpOverload, schema
from hexport.backend.frontend.program import Program, mutates


class ModuleProgram(Program):
    """Its weights are attributes and not inputs. It is read as it will be once training is over."""

    def __init__(self, module: GraphModule) -> None:
        self.graph, self.constants, self.encoded = Graph(), {}, set()
        twins: dict[Node, Node] = {}
        self.graph.output(self.graph.graph_copy(module.graph, twins))
        self.originals = {twin: node for node, twin in twins.items()}
        changed = {node.args[0] for node in self.graph.nodes if mutates(node)}
        for node in self.graph.nodes:
            parameters = (
                schema(node.target).arguments if isinstance(node.target, OpOverload) else []
            )
            for position, parameter in enumerate(parameters[: len(node.args)]):
                if parameter.name in ("train", "training"):
                    node.update_arg(position, False)
            if node.op == "call_function":
                self._fold(node)
            elif node.op == "get_attr" and node not in changed:
                value = operator.attrgetter(str(node.target))(module)
                self.constants |= {node: value.detach().cpu()} if torch.is_tensor(value) else {}

    @property
    def user_inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    def initial_state(self) -> dict[Node, tuple[str, torch.Tensor]]:
        return {}

    def updates(self) -> dict[Node, Node]:
        return {}
