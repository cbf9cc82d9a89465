"""The exchange space in a Python worker, which loads neither gRPC nor anything else large.

writer     appends to the chunks that the agent leases
reader     finds an extent's file, and prefetch fetches remote ones ahead
diagnosis  what spark-itask doctor reports
"""
