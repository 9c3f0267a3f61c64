"""Losses and advantages, as plain functions. A user's own are written in just the same way."""
