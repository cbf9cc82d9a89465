"""What users write against.

decorator, options  @interruptible
model               ITask and MITask
data_partition      DataPartition
checking            check
"""
