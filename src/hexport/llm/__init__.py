"""Language models from `transformers`, as files that an app's runner accepts."""
