"""Tensors, nodes, graphs and operators. The names here need no PyTorch, unlike the submodules."""

from hexport.backend.ir.bounds import *
from hexport.backend.ir.definition import *
from hexport.backend.ir.encoding import *
from hexport.backend.ir.graph import *
