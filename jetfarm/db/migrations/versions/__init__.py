"""One file a migration, numbered from 0001."""
