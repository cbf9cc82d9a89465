"""The C extension, or the reason why this interpreter takes the portable route."""

from zc_serializer.fallback import Code

try:
    import zc_serializer._native as native
except ImportError as error:
    _cause = "it was not built" if error.name else str(error)
    MISSING: str = Code.NO_EXTENSION.because(
        f"The C extension is not available ({_cause}), so records are pickled. For full speed, "
        "reinstall spark-itask from a wheel or with a C compiler (CPython 3.10 to 3.14, Linux)."
    )
else:
    MISSING = ""

__all__ = ["MISSING", "native"]
