"""The output that several commands share: tables, JSON, and the examples in --help."""
