"""Reviewing a run: its queues, the decisions, and what they add up to. The app only shows this."""
