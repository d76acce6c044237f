"""From the IR to a context binary: stored types, bisection and the audit."""
