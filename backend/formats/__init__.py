"""The delegate's header, the compile spec, and files."""
