"""Sends reports and notices to the destinations."""
