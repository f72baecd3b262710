"""Builds the DICOM reports and notices that the destinations require."""
