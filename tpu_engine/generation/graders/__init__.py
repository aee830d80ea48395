"""Graders give each answer a number, which serves as a reward or as a metric."""
