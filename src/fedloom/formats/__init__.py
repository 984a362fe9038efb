"""The files that clients are kept in: our own store, and other tools' formats."""
