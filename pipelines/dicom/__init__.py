"""Reading of DICOM files into series and volumes."""
