"""The demo: a node, a simulated PACS and a synthetic patient, all on loopback."""
