"""What release 0.1.0 (commit 397d08f) promised. The fixtures here are copies, never to be edited.

manual/         its pages that have examples, which tests/test_docs.py runs
files.txt       what its wheel installs
requirement.py  its version check, zc_serializer/requirement.py
"""
