"""Scoring any method's output against the released labels or a pair truth."""
