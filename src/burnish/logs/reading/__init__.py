"""Reads the logs of any trainer, by their content. Nothing in a log is ever evaluated."""
