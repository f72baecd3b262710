"""All that talks: command line, settings, DICOM services, output objects and workflows."""
