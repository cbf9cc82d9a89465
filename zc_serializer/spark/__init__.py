"""The Spark adapter.

driver  takes over RDD.partitionBy for an application that asks
stages  the two ends of a shuffle, as Spark's workers run them
"""
