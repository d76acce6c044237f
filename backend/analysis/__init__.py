"""What is known of each tensor's values, and what each node costs."""
