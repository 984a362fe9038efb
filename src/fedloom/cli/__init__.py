"""The `fedloom` command: arguments in, text out."""
