"""Solvers, which compute results from a summary or from rows."""
