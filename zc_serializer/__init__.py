"""Zero-change object transmission (ZCOT) for PySpark shuffles."""
