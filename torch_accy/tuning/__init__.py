"""Schedules that were timed on a card, and the tables that record them."""
