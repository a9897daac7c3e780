"""Seeded programs aimed at graphopt's passes, and the oracles that judge what became of them."""
