"""From ATen to the IR: decompositions, `Builder`, `Value`, layouts and the lowerings."""
