"""Result tables, and their file writers."""
