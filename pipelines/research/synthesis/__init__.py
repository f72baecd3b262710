"""Insertion of synthetic tumours, cavities and dura into real scans."""
