"""The bills: their tables, the ledger that writes them, and the queries that read them."""
