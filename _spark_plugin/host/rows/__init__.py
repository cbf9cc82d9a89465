"""Where a DataFrame's rows cross between the JVM and Python.

row_types     PySpark's own converters of values, and its Row
dataframes    collect, toLocalIterator and df.rdd, with RowPickler.java in the JVM
creating      createDataFrame and toDF
pickled_udfs  the converters of a udf and a UDTF, in the worker
arrow_udfs    the same where they are Arrow-optimized
grouped       how each version's worker runs applyInPandas and applyInArrow
aggregated    the same for aggregate and window UDFs
"""
