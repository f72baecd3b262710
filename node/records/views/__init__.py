"""Read models: the rows that commands, pages, the API and exports present."""
