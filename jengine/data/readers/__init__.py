"""Index a file once, and then read any of its rows. What a row means is no concern here."""
