"""One definition for each operator, for the parameters that hexport emits."""

from hexport.backend.ir.ops.elementwise import *
from hexport.backend.ir.ops.layers import *
from hexport.backend.ir.ops.movement import *
from hexport.backend.ir.ops.reductions import *
