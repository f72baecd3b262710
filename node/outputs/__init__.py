"""Output formats of a result: DICOM objects, a label map, an overview image and a JSON summary."""
