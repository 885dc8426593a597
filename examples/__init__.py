"""Programs that use jaxgru. Run each as a script, with `--help` for its options."""
