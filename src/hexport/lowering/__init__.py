"""`hexport.lower`: export, plan and compile a model, and write the file."""
