"""The Spark adapter. What it needs of PySpark's private names is in `_spark_plugin.host`.

driver          starts the plugin in an application, and sends TaskConfig with each function
executor        describes the running task attempt to the runtime
attempt         watches one attempt, and has its task requeued
explaining      the error of one that cannot fit, with function_names
failures        brings back the counters of failed tasks, to which peaks adds their memory
rdd, patch      the replaced methods of RDD, and how they are installed
stages          what those methods run in workers
by_position     repartition and randomSplit, with repartitioning for stock's frames
references      finds the tasks after which those two must sort
sql             the same for DataFrames' UDFs
"""
