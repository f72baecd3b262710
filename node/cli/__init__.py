"""The `glionode` command. Commands import their dependencies lazily, so that `--help` starts quickly."""
