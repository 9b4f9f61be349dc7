"""The steps behind each command, without terminal output."""
