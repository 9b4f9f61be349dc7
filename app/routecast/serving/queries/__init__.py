"""One module for each kind of query, with its request, its response and its handler."""
