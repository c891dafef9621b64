"""DICOM in and out. DICOM's patient frame is LPS."""
