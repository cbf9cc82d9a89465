"""The two ends of a shuffle, without Spark.

writer    a map task: records to segments, and handles for them
forms     whether a segment is an image or compact
handle    what travels through Spark's own shuffle
reader    a reduce task: handles to records
counters  what both have done
"""
